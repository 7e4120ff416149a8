"""Turns a caller's prompt and options into a request that is known to fit."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING

from nybble.dialogue import Parser, Turn, prepare_turn
from nybble.engine.checks import strings_in, token_ids
from nybble.engine.engine import Engine
from nybble.engine.lora import LoadedLora, choose_lora
from nybble.engine.options import Options, read_options
from nybble.engine.reply import Reply
from nybble.engine.requests import Request
from nybble.errors import (
    ContextOverflowError,
    InputError,
    OptionError,
    TemplateError,
    UnsupportedError,
)
from nybble.machine import format_bytes
from nybble.text import NAMED_TEMPLATES, ChatTemplate, Tokenizer
from nybble.text.messages import replace_surrogates
from nybble.text.tokenizer import MAX_TEXT_CHARACTERS
from nybble.vision.parts import TextWithImages
from nybble.vision.reader import ChatImages, PromptImage, Vision

if TYPE_CHECKING:
    from nybble.grammars import Constraint, Grammar, Vocabulary
    from nybble.models.pooling.pooler import Pooler, Purpose

_LARGE_CHAT = 1_000_000  # characters
_COUNTED_OVERFLOW = 16_384  # tokens
_LONGEST_COUNTED = 262_144  # tokens
# Clients recognize an overflow by its words. LangChain looks for the first, which are Anthropic's,
# and litellm for the second, which are llama.cpp's.
_TOO_LONG = "The prompt is too long"
_OVERFLOW = "exceeds the available context size"
_PURPOSES = {
    "generation": ("a language model", "chat or generate", "chat() or /v1/chat/completions"),
    "embedding": ("an embedding model", "embed", "embed() or /v1/embeddings"),
    "reranking": ("a reranker", "rerank", "rerank() or /v1/rerank"),
}


@dataclass(frozen=True)
class PreparedPrompt:
    """A prompt that is known to fit, from which any number of replies can be made."""

    tokens: tuple[int, ...]
    n_history: int | None  # the tokens before the template's generation prompt, if there is one
    starts_text: bool  # False if the reply goes on with a text that the prompt has begun
    make_constraint: Callable[[], Constraint] | None
    make_parser: Callable[[object], Parser] | None  # takes a seed for the ids of calls
    images: Sequence[PromptImage] = ()


@dataclass(frozen=True)
class Model:
    """An engine, and the tokenizer, template and defaults with which to address it."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate | None
    context: int
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, object]
    default_messages: tuple[Mapping[str, str], ...] = ()  # as Checkpoint has them
    architecture: str = ""
    pooler: Pooler | None = None  # Only an embedder or a reranker has one.
    is_encoder: bool = False
    vision: Vision | None = None
    why_no_vision: str = "It takes only text."
    adapters: Mapping[str, LoadedLora] = field(default_factory=dict)  # by name
    lora: LoadedLora | None = None  # This adapter applies to the requests that name none.
    original: Model | None = None  # the model that this is a copy of, with another `lora`

    @property
    def purpose(self) -> Purpose:
        return self.pooler.purpose if self.pooler else "generation"

    def check_purpose(self, wanted: Purpose) -> None:
        if self.purpose != wanted:
            raise self.wrong_purpose(wanted)

    def wrong_purpose(self, wanted: Purpose) -> UnsupportedError:
        (kind, _, use), (other, action, _) = _PURPOSES[self.purpose], _PURPOSES[wanted]
        return UnsupportedError(
            f"{self.name} is {kind}, so it cannot {action}. Use {other}, or else {use}.",
            field="model",
        )

    def options(self, given: Mapping[str, object], where: str, *, is_chat: bool = False) -> Options:
        defaults, n_vocab = self.sampling_defaults, self.engine.n_vocab
        options = read_options(
            given, defaults, n_vocab, where, is_chat=is_chat, token_bytes=self.tokenizer.token_bytes
        )
        if options.speculate and not self.engine.drafter_names:
            raise OptionError(
                "speculate is on, but the model was loaded with nothing to draft with. Load it "
                'with speculate="lookup" or a draft model (--speculate on the command line).',
                field="speculate",
            )
        lora = choose_lora(given.get("lora"), self.adapters, self.lora)
        return replace(options, lora=lora) if lora else options

    @cached_property
    def vocabulary(self) -> Vocabulary:
        from nybble.grammars import Vocabulary

        if self.original is not None:
            return self.original.vocabulary
        return Vocabulary(self.tokenizer, self.engine.n_vocab, self.end_tokens)

    def reply_to_prompt(self, prompt: object, options: Options, called_at: float) -> Reply:
        return self.make_reply(self.prepare_text(prompt, options), options, called_at)

    def reply_to_chat(self, messages: object, options: Options, called_at: float) -> Reply:
        return self.make_reply(self.prepare_chat(messages, options), options, called_at)

    def prepare_text(self, prompt: object, options: Options) -> PreparedPrompt:
        """Check and tokenize a text or a list of token ids. This can take a while."""
        if isinstance(prompt, TextWithImages):
            images, bare = self.new_images(), ChatTemplate("", self.tokenizer, add_start=True)
            tokens = images.encode_written(bare, images.take_text(prompt), self._token_limit)
            return self.prepare(Turn(tokens, options.grammar), options, images.spans)
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self._token_limit) if prompt else []
            self._refuse_past_limit(len(tokens))
        else:
            tokens = token_ids(prompt, self.engine.n_vocab, "text or a list of token ids")
        return self.prepare(Turn(tokens, options.grammar), options)

    def prepare_chat(self, messages: object, options: Options) -> PreparedPrompt:
        """Check, render and tokenize a chat. This can take a while."""
        images = self.new_images()
        return self.prepare(self._write_turn(messages, options, images), options, images.spans)

    def count_chat(self, messages: object, options: Options) -> int:
        """The tokens of a chat's prompt, which need not fit the context."""
        roomy = replace(self, context=max(self.context, _LONGEST_COUNTED))
        return len(roomy._write_turn(messages, options, roomy.new_images()).tokens)

    def new_images(self) -> ChatImages:
        return ChatImages(self.vision or self.why_no_vision, self._refuse_past_limit)

    def _write_turn(self, messages: object, options: Options, images: ChatImages) -> Turn:
        self.check_purpose("generation")
        if self.template is None:
            raise TemplateError(
                f"{self.name} has no chat template. Use generate() for plain text, or load it "
                f"with chat_template= a file, Jinja text or a name: {', '.join(NAMED_TEMPLATES)}."
            )
        if isinstance(messages, list | tuple) and len(messages) > self.context:
            raise self._overflow(f"{len(messages)} messages")
        messages = images.take(messages)
        # A huge chat is judged by its bare text first, which spares escaping and rendering it.
        text = "".join(strings_in([messages, options.turn]))
        if len(text) > max(_LARGE_CHAT, 32 * self.context):
            start = replace_surrogates(text[:MAX_TEXT_CHARACTERS])
            self._refuse_past_limit(len(self.tokenizer.encode_bare(start, self._token_limit)))
        turn = prepare_turn(
            self.template,
            self.tokenizer,
            messages,
            grammar=options.grammar,
            default_messages=self.default_messages,
            limit=self._token_limit,
            encode=images.encode_written,
            **options.turn,
        )
        self._refuse_past_limit(len(turn.tokens))
        return turn

    def prepare(
        self, turn: Turn, options: Options, images: Sequence[PromptImage] = ()
    ) -> PreparedPrompt:
        """Check that the tokens fit the model, and compile the reply's grammar."""
        self.check_purpose("generation")
        tokens = turn.tokens
        self.check_fit(len(tokens), n_spare=1)
        self.check_vocabulary(tokens)
        if images and options.prompt_logprobs is not None:
            raise OptionError(
                "prompt_logprobs cannot go with images, which are not predicted. Leave it out.",
                field="prompt_logprobs",
            )
        constraint = None
        if turn.grammar is not None:
            if options.ignore_eos:
                raise OptionError(
                    "ignore_eos cannot go with a schema, a grammar or tools, which decide where "
                    "the reply ends. Leave it out.",
                    field="ignore_eos",
                )
            stripped_prefix = self.tokenizer.stripped_prefix([] if turn.starts_text else tokens)
            constraint = self._constraint(turn.grammar, stripped_prefix, turn.continued).restarted
        return PreparedPrompt(
            tuple(tokens), turn.n_history, turn.starts_text, constraint, turn.make_parser, images
        )

    def make_reply(self, prepared: PreparedPrompt, options: Options, called_at: float) -> Reply:
        """Quickly make a reply that shares no state with others to the same prompt.

        `options` are those that the prompt was prepared with, but may differ in how they sample.
        """
        request = Request(
            list(prepared.tokens),
            options,
            context=self.context,
            end_tokens=self.end_tokens,
            constraint=prepared.make_constraint() if prepared.make_constraint else None,
            n_history=prepared.n_history,
            images=prepared.images,
        )
        parser = None
        if prepared.make_parser is not None:
            # A reply that can be repeated has the same call ids each time.
            is_random = options.seed is None and options.temperature > 0
            parser = prepared.make_parser(os.urandom(16) if is_random else options.seed)
        return Reply(
            request, self.tokenizer, called_at, starts_text=prepared.starts_text, parser=parser
        )

    def _constraint(
        self, grammar: Grammar, stripped_prefix: bytes, continued: Sequence[int]
    ) -> Constraint:
        constraint = self.vocabulary.start(grammar, stripped_prefix)
        if continued:  # If the grammar refuses these tokens, it covers the reply alone.
            constraint.resume(continued)
        return constraint

    def _overflow(self, size: str, n_spare: int = 1) -> ContextOverflowError:
        reply = ", reply included" if n_spare else ""
        return ContextOverflowError(
            f"{_TOO_LONG}. It has {size}, but the context holds {self.context}{reply}, so it "
            f"{_OVERFLOW}. Shorten it, or load the model with a larger context."
        )

    @property
    def _token_limit(self) -> int:
        """Tokenizing stops past this, which leaves room to count most prompts that overflow."""
        return self.context + _COUNTED_OVERFLOW

    def _refuse_past_limit(self, n_tokens: int) -> None:
        if n_tokens > self._token_limit:
            raise self._overflow(f"more than {self._token_limit} tokens")

    def check_vocabulary(self, tokens: list[int]) -> None:
        if max(tokens) >= self.engine.n_vocab:
            raise InputError(
                f"The prompt has token {max(tokens)}, but {self.name} has weights for only "
                f"{self.engine.n_vocab:,} tokens. Remove {self.tokenizer.decode([max(tokens)])!r}."
            )

    def check_fit(self, n_tokens: int, n_spare: int) -> None:
        if not n_tokens:
            raise InputError("The prompt is empty. Give at least one token.")
        reply = ", reply included" if n_spare else ""
        if n_tokens + n_spare > self.context:
            raise self._overflow(f"{n_tokens} tokens", n_spare)
        if n_tokens + n_spare > self.engine.capacity:
            # The margin leaves room for a reply, and covers format_bytes rounding down.
            needed = ceil(self.engine.bytes_for(n_tokens + 192) * 1.01)
            raise ContextOverflowError(
                f"{_TOO_LONG}. It has {n_tokens} tokens, but the KV cache has room for "
                f"{self.engine.capacity}{reply}, so it {_OVERFLOW}. Shorten it, or give the cache "
                f"{format_bytes(needed)} or more: raise whichever of cache_budget and "
                "memory_budget limits it."
            )
