"""Chat formats that can be chosen by name, for models that carry no template."""

_CHATML = r"""
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
"""

_LLAMA_3 = r"""
{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' }}
    {{- message.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}
"""

# The formats below have a place for one system text, and for user and assistant turns only.
_SYSTEM_AND_TURNS = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set turns = messages if system is none else messages[1:] %}
{%- if not turns %}
    {{- raise_exception('this format needs a user message') }}
{%- endif %}
{%- for turn in turns %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('after any system message, user and assistant must take turns') }}
    {%- endif %}
{%- endfor %}
"""

_LLAMA_2 = r"""
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {%- set lead = '<<SYS>>\n' ~ system ~ '\n<</SYS>>\n\n' if loop.first and system %}
        {{- bos_token ~ '[INST] ' ~ (lead ~ turn.content) | trim ~ ' [/INST]' }}
    {%- else %}
        {{- ' ' ~ turn.content | trim ~ ' ' ~ eos_token }}
    {%- endif %}
{%- endfor %}
"""

_MISTRAL = r"""
{{- bos_token }}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {%- set lead = system ~ '\n\n' if loop.first and system %}
        {{- '[INST] ' ~ lead ~ turn.content ~ ' [/INST]' }}
    {%- else %}
        {{- ' ' ~ turn.content | trim ~ eos_token }}
    {%- endif %}
{%- endfor %}
"""

# The default system text is the one that Vicuna was trained with.
_VICUNA = r"""
{%- if system is none %}
    {{- 'A chat between a curious user and an artificial intelligence assistant. ' }}
    {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " }}
{%- elif system %}
    {{- system ~ ' ' }}
{%- endif %}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {{- 'USER: ' ~ turn.content ~ ' ' }}
    {%- else %}
        {{- 'ASSISTANT: ' ~ turn.content | trim ~ eos_token }}
    {%- endif %}
{%- endfor %}
{{- 'ASSISTANT:' if add_generation_prompt }}
"""

# What closes a turn in the formats that do not use the model's EOS for it.
TURN_ENDINGS = ("<|im_end|>", "<|eot_id|>")

NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "llama-2": _SYSTEM_AND_TURNS + _LLAMA_2,
    "llama-3": _LLAMA_3,
    "mistral": _SYSTEM_AND_TURNS + _MISTRAL,
    "vicuna": _SYSTEM_AND_TURNS + _VICUNA,
}
