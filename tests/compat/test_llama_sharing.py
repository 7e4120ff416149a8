"""One Llama with several callers, and streams that nobody finishes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.tiny import tiny_gguf

from nybble.compat.llama_cpp import Llama

LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 50.0)


@pytest.fixture
def llama(tmp_path):
    model = Llama(str(tiny_gguf(tmp_path / "a.gguf", kind="F32")), n_ctx=256, n_threads=1)
    yield model
    model.close()


def text(llama, prompt, **arguments):
    return llama(prompt, logit_bias=LETTERS, **arguments)["choices"][0]["text"]


def test_an_abandoned_stream_leaves_a_later_sequence_alone(llama):
    chunks = llama([1, 2, 3], stream=True, logit_bias=LETTERS)
    first = next(chunks)["choices"][0]["text"]
    next(chunks)
    assert list(llama.eval_tokens) == [1, 2, 3, ord(first)]
    llama.reset()
    llama.eval([9, 8])
    del chunks
    assert list(llama.eval_tokens) == [9, 8]


def test_unfinished_streams_leave_room_for_a_full_context(llama):
    held = [llama([n] * 200, stream=True, logit_bias=LETTERS) for n in range(20)]
    held.append(llama.generate([30] * 200))
    for stream in held:
        next(stream)
    assert len(text(llama, [40] * 200, max_tokens=None)) == 56


def test_threads_get_the_texts_of_their_own_seeds(llama):
    def reply(seed):
        return text(llama, [seed] * 150, seed=seed, repeat_penalty=1 + seed % 2)

    expected = list(map(reply, range(8)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(8))) == expected
