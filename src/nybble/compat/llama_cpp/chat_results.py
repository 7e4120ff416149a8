"""Text completions and their chunks, reshaped as a chat's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nybble.compat.llama_cpp.completions import Result

_EMPTY_DELTA = dict.fromkeys(("role", "content", "function_call", "tool_calls"))


def message_result(completion: Result, tool: str | None) -> Result:
    """With `tool`, the completion's text is that function's arguments."""
    choice = completion["choices"][0]
    message, reason = {"role": "assistant", "content": choice["text"]}, choice["finish_reason"]
    if tool is not None:
        message |= {"content": None, **_call(completion, tool)}
        reason = "tool_calls"
    return whole(completion, message, choice["logprobs"], reason) | {"usage": completion["usage"]}


def delta_results(chunks: Iterable[Result], tool: str | None) -> Iterator[Result]:
    blank = {} if tool is None else _EMPTY_DELTA
    for index, chunk in enumerate(chunks):
        if index == 0:
            yield part(chunk, blank | {"role": "assistant"})
        choice = chunk["choices"][0]
        reason = choice["finish_reason"]
        if tool is None:
            delta = {} if reason else {"content": choice["text"]}
            yield part(chunk, delta, choice["logprobs"], reason)
        else:
            delta = blank | _call(chunk, tool, index=0)
            if index:  # clients join the deltas, so a repeated name would pile up
                delta["tool_calls"][0]["function"]["name"] = None
            yield part(chunk, delta, choice["logprobs"])
            if reason:
                yield part(chunk, dict(blank), None, "tool_calls")


def whole(head: Result, message: Result, table: Result | None, reason: str) -> Result:
    return _result(head, "chat.completion", {"message": message}, table, reason)


def part(
    head: Result, delta: Result, table: Result | None = None, reason: str | None = None
) -> Result:
    return _result(head, "chat.completion.chunk", {"delta": delta}, table, reason)


def _result(
    head: Result, kind: str, body: Result, table: Result | None, reason: str | None
) -> Result:
    logprobs = None if table is None else _by_token(table)
    return {
        "id": "chat" + head["id"],
        "object": kind,
        "created": head["created"],
        "model": head["model"],
        "choices": [{"index": 0, **body, "logprobs": logprobs, "finish_reason": reason}],
    }


def _call(completion: Result, tool: str, **place: int) -> Result:
    function = {"name": tool, "arguments": completion["choices"][0]["text"]}
    call = {**place, "id": f"call__0_{tool}_{completion['id']}", "type": "function"}
    return {"function_call": function, "tool_calls": [call | {"function": dict(function)}]}


def _by_token(table: Result) -> Result:
    def entry(token: str, logprob: float) -> Result:
        return {"token": token, "logprob": logprob, "bytes": None}

    rows = zip(table["tokens"], table["token_logprobs"], table["top_logprobs"], strict=True)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*item) for item in top.items()]}
        for token, logprob, top in rows
    ]
    return {"content": content, "refusal": None}
