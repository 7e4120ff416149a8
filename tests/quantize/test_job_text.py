"""In the tiny vocabulary byte b is token b, so a text's tokens are its UTF-8 bytes."""

import json
import os
import threading
from contextlib import suppress
from datetime import date

import numpy as np
import pytest
from support.tiny import CHATML, IM_END, IM_START, edit_json, tiny_gguf, tiny_gpt2, tiny_llama

from nybble.checkpoints import open_checkpoint
from nybble.errors import InputError
from nybble.quantize.job.config import read_config
from nybble.quantize.job.encoder import Encoder
from nybble.quantize.job.reading import read_windows
from nybble.quantize.job.writing import write_windows
from nybble.quantize.source import read_source

N_TOKENS = 32
TEXT = "".join(f"Line {number}: café <|im_end|>\n\n" for number in range(20))


def cut(tokens, length, numbers):
    return [list(tokens[number * length :][:length]) for number in numbers]


def source_of(model):
    return read_source(open_checkpoint(model))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=N_TOKENS)


@pytest.fixture
def read(model, tmp_path):
    def windows(data, name="text.txt", n_windows=2, model=model):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_windows(tmp_path / name, Encoder(source_of(model)), n_windows)

    return windows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_windows_are_spread_over_the_text_however_the_text_was_saved(read, encoding, ending):
    windows = read(f"\n{TEXT}".replace("\n", ending).encode(encoding))
    assert (windows.shape, windows.dtype) == ((6, N_TOKENS), np.int32)
    assert windows.tolist() == cut(TEXT.encode(), N_TOKENS, [0, 2, 5, 8, 10, 13])  # of 16


def test_each_window_starts_with_the_bos(read, tmp_path):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": IM_START}
    model = tiny_gguf(
        tmp_path / "bos.gguf", kind="F32", metadata=metadata, max_position_embeddings=N_TOKENS
    )
    windows = read(TEXT, model=model)
    assert windows[:, 0].tolist() == [IM_START] * 6
    assert windows[:, 1:].tolist() == cut(
        TEXT.encode(), N_TOKENS - 1, [0, 2, 5, 8, 11, 14]
    )  # of 17


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_jsonl_holds_texts_and_chats(read, name):
    records = [{"text": "one", "id": 1}, {"messages": [{"role": "user", "content": "<|im_end|>"}]}]
    lines = "\n\n".join(map(json.dumps, records * 10))
    both = [*b"one", IM_END, IM_START, *b"user\n<|im_end|>", IM_END, *b"\n"]
    assert read(lines, name).tolist() == cut(both * 10, N_TOKENS, range(6))


def test_sharegpts_conversations_are_chats(read):
    turns = [("system", "system", "Be brief"), ("human", "user", "Hi"), ("gpt", "assistant", "Yo")]
    theirs = {"conversations": [{"from": speaker, "value": text} for speaker, _, text in turns]}
    usual = {"messages": [{"role": role, "content": text} for _, role, text in turns]}
    first, second = (read(f"{json.dumps(each)}\n" * 9).tolist() for each in (theirs, usual))
    assert first == second


def test_todays_date_stays_out_of_chats(read, tmp_path):
    model = tiny_llama(tmp_path / "dated", max_position_embeddings=N_TOKENS)
    template = "{{ strftime_now('%Y-%m-%d') }}" + CHATML
    edit_json(model / "tokenizer_config.json", chat_template=template)
    line = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    text = bytes(read(f"{line}\n" * 20, model=model)[0, :10].tolist()).decode()
    assert date.fromisoformat(text) < date.today()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "", "only 0 tokens.* Use a longer text"),
        ("a.txt", "x" * 170, "only 171 tokens.* take 192. Use --windows 1, "),
        ("a.txt", b"caf\xe9", "Line 1 .* not valid UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "Line 3 .* not a JSON object"),
        ("a.json", '[{"text": "a"}]', "Line 1 .* one on each line"),
        ("a.jsonl", '{"content": "a"}', 'needs a "text" string or a "messages" list'),
        ("a.jsonl", '{"messages": [{"from": "human"}]}', "Line 1 .* needs a 'role'"),
        ("a.jsonl", r'{"text": "\ud800"}', "Line 1 .* lone surrogate"),
    ],
)
def test_unusable_text_is_refused_by_its_cause(read, name, data, cause):
    with pytest.raises(InputError, match=cause):
        read(data, name)


def test_chats_need_a_template(read, tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        read('{"messages": [{"role": "user", "content": "Hi"}]}', model=tiny_gpt2(tmp_path / "m"))


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_only_the_start_of_an_endless_text_is_read(model, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)

    def feed():
        with suppress(BrokenPipeError), pipe.open("wb") as file:
            while True:
                file.write(b"some words\n" * 1000)

    threading.Thread(target=feed, daemon=True).start()
    windows = read_windows(pipe, Encoder(source_of(model)), 1)
    assert bytes(windows[0, :22].tolist()) == b"some words\n" * 2


def test_the_models_own_text_is_varied_and_fixed_by_the_seed(tmp_path):
    model = tiny_llama(tmp_path / "model", max_position_embeddings=128)
    source = source_of(model)

    def write(**flags):
        config = read_config(str(model), str(tmp_path / "out"), **flags)
        return write_windows(config, source, Encoder(source))

    windows = write(windows=4, threads=1)
    assert windows.shape == (8, 128)
    assert len({row[:40].tobytes() for row in windows}) == 8
    assert 0 < (windows[:, 0] == IM_START).sum() < 8  # chats, and other text
    assert np.array_equal(write(windows=4, threads=2), windows)
    assert np.array_equal(write(method="rtn"), windows[-4:])
    assert not np.array_equal(write(method="rtn", seed=1), windows[-4:])


def test_a_model_that_loops_is_started_afresh(tmp_path):
    def only_a(tensors):
        for name, values in tensors.items():
            values[:] = "norm" in name or "embed" in name
        tensors["lm_head.weight"][ord("a")] = 1

    model = tiny_llama(tmp_path / "model", edit=only_a, max_position_embeddings=256)
    source, config = source_of(model), read_config(str(model), str(tmp_path / "out"), method="rtn")
    text = "".join(map(chr, write_windows(config, source, Encoder(source)).ravel()))
    assert "a" * 24 in text
    assert "a" * 30 not in text
