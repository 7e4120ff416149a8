"""The LLM class: nybble's public interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from nybble.engine import blocking
from nybble.engine.blocking import Stream
from nybble.engine.checks import (
    flag,
    ordered_items,
    refuse_unknown,
    show,
    strings_in,
    token_ids,
)
from nybble.engine.results import Completion
from nybble.engine.structure import STRUCTURE_OPTIONS
from nybble.errors import ClosedError, InputError, NybbleError

if TYPE_CHECKING:
    from nybble.engine.asynchronous import AsyncStream
    from nybble.engine.reply import Reply
    from nybble.loading import LoadedModel

TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | TokenIds
Adapter = str | os.PathLike[str]
Messages = Sequence[Mapping[str, Any]]

_LOAD_OPTIONS = (
    "quant",
    "activations",
    "kv",
    "threads",
    "context",
    "cache_budget",
    "memory_budget",
    "cache_dir",
    "cache_dir_budget",
    "chat_template",
    "speculate",
    "sparsity",
    "mmproj",
    "image_tokens",
    "lora",
    "device",
    "vram_budget",
    "cpu_moe",
)
_SHORT_TEXT = 8192  # This many characters are tokenized without holding up an event loop.


class LLM:
    """A loaded language model. Its methods are thread-safe, and concurrent calls share steps.

    Every refusal is a NybbleError, after which the model still works. The generating methods take
    these options: max_tokens, temperature (0 is greedy), temperature_first, top_k, top_p, min_p,
    typical_p, top_n_sigma, xtc_probability, xtc_threshold, DRY's options such as dry_multiplier,
    repeat_penalty, repeat_last_n, presence_penalty, frequency_penalty, logit_bias, suppress_tokens,
    seed, stop, ignore_eos, end_tokens, process_logits, logprobs, cancel (a threading.Event),
    speculate (False switches it off), lora, cache_salt, exact_reuse, fair_share_key, and one of
    json_schema, response_format and grammar (GBNF). Their defaults come from the model. One that
    states no sampling gets temperature 0.8, top_k 40, top_p 0.95 and min_p 0.05. Chats also take
    tools, tool_choice, parallel_tool_calls and thinking.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quant: str = "auto",
        activations: str = "int8",
        kv: str = "float16",
        threads: int | None = None,
        context: int | None = None,
        cache_budget: int | str | None = None,
        memory_budget: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_budget: int | str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        speculate: str | os.PathLike[str] | Literal[False] | None = None,
        sparsity: float | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        image_tokens: int | None = None,
        lora: Adapter | Mapping[str, Adapter] | None = None,
        device: str = "auto",
        vram_budget: int | str | None = None,
        cpu_moe: bool | int = False,
        **unknown: Any,
    ) -> None:
        """Load a hub name, a folder or a GGUF file.

        quant: for a float checkpoint, "none", "int8", "int6" to "int2", or "nf4". "auto" is int8,
            or else the most bits that fit the machine. A quantized checkpoint stays as it is.
        activations: "int8", or "float" for exact arithmetic on quantized weights.
        kv: "float16", or "int8" for a KV cache of about half the size.
        threads: by default, the physical cores that this process may use.
        context: the most tokens in a prompt and its reply; by default the trained length.
        cache_budget: bytes, or text such as "3.5GB", for KV pages and saved prefixes.
        memory_budget: the same for all the model's memory. The experts that do not fit in it, or
            in the free memory, are read from the disk when needed. The text stays the same.
        cache_dir: a folder in which saved prefixes outlive the model and the process.
        cache_dir_budget: the most that they take there; 20 GB by default.
        chat_template: a name, a file or Jinja text, in place of the model's own.
        speculate: what drafts tokens, which makes the same text sooner: "lookup", "mtp" for the
            checkpoint's own MTP layer, a smaller model with the same vocabulary, or False for
            nothing. By default a CPU uses the first two, as far as they pay.
        sparsity: the share of each projection's inputs, up to 0.9, that decoding skips at a cost
            in quality. 0 switches off a PowerInfer model's predictors.
        mmproj: the file with a GGUF model's vision tower, if it is not the one beside the model.
        image_tokens: the most tokens that an image becomes. Fewer are faster, and see less detail.
        lora: a LoRA adapter to apply, as a PEFT folder, a hub name or a GGUF file. Or a dict of
            them by name, from which each call chooses with its own `lora`.
        device: "cpu", "gpu", or "auto", which is the CPU unless vram_budget is given.
        vram_budget: the most GPU memory to use, in bytes or as text such as "3.5GB", or else a
            count such as "20 layers". What does not fit runs on the CPU.
        cpu_moe: with a GPU, True keeps all routed experts on the CPU, and a number keeps those of
            so many first layers there.
        """
        # Its readers would double the time to import this class.
        from nybble.loading import check_options, load

        refuse_unknown(unknown, _LOAD_OPTIONS, "LLM()")
        self._model: LoadedModel | None
        options = check_options(
            quant=quant,
            activations=activations,
            kv=kv,
            threads=threads,
            context=context,
            cache_budget=cache_budget,
            memory_budget=memory_budget,
            cache_dir=cache_dir,
            cache_dir_budget=cache_dir_budget,
            chat_template=chat_template,
            speculate=speculate,
            sparsity=sparsity,
            mmproj=mmproj,
            image_tokens=image_tokens,
            lora=lora,
            device=device,
            vram_budget=vram_budget,
            cpu_moe=cpu_moe,
        )
        self._model = load(model, options)

    @classmethod
    def from_loaded(cls, model: LoadedModel) -> LLM:
        """Wrap a model that nybble's own code has loaded. This is not part of the public API."""
        llm = cls.__new__(cls)
        llm._model = model
        return llm

    @property
    def loaded(self) -> LoadedModel:
        """The interface for nybble's own code. It is not part of the public API."""
        if (model := self._model) is None:
            raise ClosedError("This model has been closed. Load it again with LLM(...).")
        model.engine.check()
        return model

    def tokenize(self, text: str, **unknown: Any) -> list[int]:
        """The token ids of `text`, as `generate` or `embed` would see it."""
        refuse_unknown(unknown, (), "tokenize()")
        if not isinstance(text, str):
            raise InputError(f"Expected text, but got {type(text).__name__}: {show(text)}.")
        model, tokenizer = self.loaded, self.loaded.tokenizer
        if model.purpose == "embedding":
            return tokenizer.frame.around(tokenizer.encode_bare(text))
        return tokenizer.encode(text)

    def detokenize(self, tokens: TokenIds, **unknown: Any) -> str:
        """The text of token ids."""
        refuse_unknown(unknown, (), "detokenize()")
        model = self.loaded
        n_known = max(model.engine.n_vocab, model.tokenizer.n_tokens)
        return model.tokenizer.decode(token_ids(tokens, n_known))

    def logits(
        self, tokens: TokenIds, *, lora: str | Literal[False] | None = None, **unknown: Any
    ) -> NDArray[np.float32]:
        """The logits after each token of a fresh sequence, [len(tokens), vocabulary size]."""
        refuse_unknown(unknown, ("lora",), "logits()")
        return self.loaded.with_lora(lora).logits(tokens)

    def embed(self, texts: str | Iterable[Prompt], **options: Any) -> NDArray[np.float32]:
        """An embedding model's vectors, [len(texts), size], or [size] for a lone string.

        prompt_name: one of the model's own prompts, such as "query", to put before each text.
        prompt: such a text itself.
        truncate: cut a text that is too long, which otherwise raises ContextOverflowError.
        dimensions: keep only the first so many values, before any normalization.
        normalize: whether vectors get a length of 1; by default as the model's files say.
        """
        from nybble.engine.embedding import EMBED_OPTIONS, prepare_embedding

        model = self.loaded.with_lora(options.pop("lora", None))
        refuse_unknown(options, EMBED_OPTIONS, "embed()")
        items = [texts] if isinstance(texts, str) else ordered_items(texts, "a list of texts")
        vectors = prepare_embedding(model, items, **options).run()
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> NDArray[np.float32]:
        """A reranker's raw score for each document, in their order. Higher is more relevant.

        It takes prompt_name, prompt and truncate, as `embed` does.
        """
        from nybble.engine.embedding import RERANK_OPTIONS, prepare_reranking

        model = self.loaded.with_lora(options.pop("lora", None))
        refuse_unknown(options, RERANK_OPTIONS, "rerank()")
        items = ordered_items(documents, "a list of documents")
        return prepare_reranking(model, query, items, **options).run().ravel()

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text or a list of token ids, with no chat template."""
        model, make_reply = self._continue(prompt, options, "generate()")
        return blocking.complete(model.engine, [make_reply()])[0]

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """Run prompts as one batch. Each gets what `generate` would give it, in the same order."""
        called_at, model = perf_counter(), self.loaded
        checked = model.options(options, "generate_many()")
        replies = []
        for index, prompt in enumerate(ordered_items(prompts, "a list of prompts")):
            try:
                replies.append(model.reply_to_prompt(prompt, checked, called_at))
            except InputError as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return blocking.complete(model.engine, replies) if replies else []

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate`, but an iterator of one Piece a token. Closing it stops the work."""
        model, make_reply = self._continue(prompt, options, "stream()")
        return Stream(model.engine, make_reply())

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Any
    ) -> Completion: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    @overload
    def chat(self, messages: Messages, *, stream: bool, **options: Any) -> Completion | Stream: ...
    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Any
    ) -> Completion | Stream:
        """Answer a list of {"role": ..., "content": ...}: a Completion, or with `stream` Pieces."""
        model, make_reply = self._answer(messages, options, "chat()")
        if flag("stream", stream):
            return Stream(model.engine, make_reply())
        return blocking.complete(model.engine, [make_reply()])[0]

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate` for asyncio. Cancelling the task stops the work."""
        from nybble.engine import asynchronous

        model, make_reply = self._continue(prompt, options, "agenerate()")
        return await asynchronous.complete(
            model.engine, _now_if_quick(make_reply, [prompt], options)
        )

    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """`stream` for asyncio: use it with `async for`."""
        from nybble.engine.asynchronous import AsyncStream

        model, make_reply = self._continue(prompt, options, "astream()")
        return AsyncStream(model.engine, _now_if_quick(make_reply, [prompt], options))

    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Any
    ) -> Coroutine[Any, Any, Completion]: ...
    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[True], **options: Any
    ) -> AsyncStream: ...
    @overload
    def achat(
        self, messages: Messages, *, stream: bool, **options: Any
    ) -> Coroutine[Any, Any, Completion] | AsyncStream: ...
    def achat(
        self, messages: Messages, *, stream: bool = False, **options: Any
    ) -> Coroutine[Any, Any, Completion] | AsyncStream:
        """`chat` for asyncio: await the Completion, or with `stream` use `async for`."""
        from nybble.engine import asynchronous

        if isinstance(messages, list | tuple):
            # The caller may change them before we look.
            messages = [dict(item) if isinstance(item, Mapping) else item for item in messages]
        model, make_reply = self._answer(messages, options, "achat()")
        if flag("stream", stream):
            return asynchronous.AsyncStream(
                model.engine, _now_if_quick(make_reply, strings_in(messages), options)
            )
        return asynchronous.complete(model.engine, make_reply)

    def close(self) -> None:
        """Stop all work and free the weights, cache and threads. Closing again does nothing."""
        if (model := self._model) is not None:
            model.close()
            self._model = None

    def __enter__(self) -> LLM:
        self.loaded.engine.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise NybbleError(
            "An LLM cannot be copied or pickled. Share it between threads, or pass the model's "
            "name to the other process and load it there."
        )

    def __repr__(self) -> str:
        model = getattr(self, "_model", None)
        return "<LLM, closed>" if model is None else f"<LLM {model.name!r}>"

    def _continue(
        self, prompt: object, options: Mapping[str, object], where: str
    ) -> tuple[LoadedModel, Callable[[], Reply]]:
        """Check the options now, and leave the prompt to the returned function."""
        called_at, model = perf_counter(), self.loaded
        checked = model.options(options, where)
        return model, partial(model.reply_to_prompt, prompt, checked, called_at)

    def _answer(
        self, messages: object, options: Mapping[str, object], where: str
    ) -> tuple[LoadedModel, Callable[[], Reply]]:
        called_at, model = perf_counter(), self.loaded
        checked = model.options(options, where, is_chat=True)
        return model, partial(model.reply_to_chat, messages, checked, called_at)


def _now_if_quick(
    make_reply: Callable[[], Reply], texts: Iterable[object], options: Mapping[str, object]
) -> Reply | Callable[[], Reply]:
    if any(options.get(name) is not None for name in (*STRUCTURE_OPTIONS, "tools")):
        return make_reply
    n_characters = sum(len(text) for text in texts if isinstance(text, str))
    return make_reply() if n_characters <= _SHORT_TEXT else make_reply
