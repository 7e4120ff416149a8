"""A tiny model of each family that has operations beyond Llama's."""

from support import inkling, qwen3_5, qwen4
from support.families import build_reference, save
from support.hybrids import HYBRIDS, save_hybrid
from support.relatives import RELATIVES

_LONG = {"max_position_embeddings": 8192}
_QWEN = {"layer_types": [qwen3_5.LINEAR, qwen3_5.FULL]} | _LONG
_OWN_WRITERS = {
    "qwen3_5": (qwen3_5.tiny_qwen3_5, _QWEN),
    "qwen3_5_moe": (qwen3_5.tiny_qwen3_5, qwen3_5.MOE | _QWEN),
    "qwen3_next": (qwen3_5.tiny_qwen3_5, qwen3_5.NEXT | _QWEN),
    "qwen4": (qwen4.tiny_qwen4, _QWEN),
    "inkling": (inkling.tiny_inkling, inkling.SHORT | {"model_max_length": 8192}),
}
_NARROW_HEADS = {"gemma4 dense": {"head_dim": 16, "global_head_dim": 32}}
# Both tables have a Granite.
RECENT_FAMILIES = [*_OWN_WRITERS, *RELATIVES, *(f"{name} hybrid" for name in HYBRIDS)]


def save_recent(name, folder):
    if name in _OWN_WRITERS:
        write, settings = _OWN_WRITERS[name]
        write(folder, **settings)
    elif name in RELATIVES:
        config = RELATIVES[name]
        text = config.get("text_config", config) | _NARROW_HEADS.get(name, {}) | _LONG
        config = config | ({"text_config": text} if "text_config" in config else text)
        save(build_reference(config), folder, config)
    else:
        save_hybrid(name.removesuffix(" hybrid"), folder, **_LONG)
    return folder
