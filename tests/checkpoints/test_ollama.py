import json

import numpy as np
import pytest
from support.stores import ollama_model
from support.tiny import tiny_gguf

from nybble import LLM, reporting
from nybble.checkpoints import open_checkpoint
from nybble.errors import CheckpointError, UnsupportedError


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "模型 é"))
    monkeypatch.setattr(reporting, "_said", set())
    return tmp_path / "模型 é"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("weights") / "tiny.gguf")


@pytest.mark.parametrize(
    ("manifest", "typed", "name"),
    [
        ("registry.ollama.ai/library/tiny/latest", "tiny", "tiny:latest"),
        ("registry.ollama.ai/library/tiny/1b-q4_K_M", "Tiny:1b-q4_k_m", "tiny:1b-q4_K_M"),
        ("registry.ollama.ai/library/tiny/1b", "registry.ollama.ai/library/tiny:1b", "tiny:1b"),
        ("registry.ollama.ai/me/tiny/latest", "me/tiny", "me/tiny:latest"),
        ("hf.co/me/tiny-GGUF/Q4_0", "hf.co/me/tiny-GGUF:Q4_0", "hf.co/me/tiny-GGUF:Q4_0"),
    ],
)
def test_a_name_opens_its_blob_in_place(store, weights, caplog, manifest, typed, name):
    ollama_model(store, manifest, model=weights, license="MIT", projector="unread")
    checkpoint = open_checkpoint(f"ollama:{typed}")
    assert (checkpoint.name, checkpoint.path.parent) == (f"ollama:{name}", store / "blobs")
    assert (len(checkpoint.tensors), caplog.text) == (21, "")


def test_parameters_become_the_defaults(store, weights):
    options = {"temperature": 0.7, "top_k": 9, "repeat_penalty": 1.3, "presence_penalty": 1}
    with LLM(weights, threads=1) as llm:
        text = llm.generate("Hi", max_tokens=40, seed=1, **options).text
    stop = next(letter for letter in text[3:] if letter.isascii() and letter.isalnum())
    ollama_model(store, model=weights, params=options | {"stop": [stop]})
    with LLM("ollama:tiny", threads=1) as llm:
        assert llm.generate("Hi", max_tokens=40, seed=1).text == text.partition(stop)[0]


def test_what_is_not_applied_is_said(store, weights, caplog):
    layers = {"template": "{{ .Prompt }}", "system": "Be Mario.", "params": {"num_ctx": 64}}
    ollama_model(store, model=weights, **layers)
    assert open_checkpoint("ollama:tiny").sampling_defaults == {}
    assert "not applied: num_ctx, system message" in caplog.text
    assert "Go template for ollama:tiny:latest is not used. Chats follow" in caplog.text


def test_a_model_with_only_a_go_template_is_told_to_choose_one(store, tmp_path, caplog):
    bare = tiny_gguf(tmp_path / "bare.gguf", metadata={"tokenizer.chat_template": None})
    ollama_model(store, model=bare, template="[INST] {{ .Prompt }} [/INST]")
    open_checkpoint("ollama:tiny")
    assert "set chat_template to chat" in caplog.text


def test_an_encoder_in_the_same_file_is_skipped(store, weights, tmp_path):
    encoder = {name: np.ones(32, "float32") for name in ("v.post_ln.weight", "mm.0.bias")}
    keys = {"llama.vision.block_count": 1, "llama.mm.tokens_per_image": 4}
    both = tiny_gguf(tmp_path / "both.gguf", metadata=keys, edit=lambda t: t.update(encoder))
    ollama_model(store, model=both)
    with LLM("ollama:tiny", threads=1) as llm, LLM(weights, threads=1) as plain:
        np.testing.assert_array_equal(llm.logits([1, 2]), plain.logits([1, 2]))


@pytest.mark.parametrize("kind", ["adapter", "tensor"])
def test_a_layer_that_changes_the_weights_is_refused(store, weights, kind):
    ollama_model(store, model=weights, **{kind: "more weights"})
    with pytest.raises(UnsupportedError, match=f"'{kind}' layer"):
        open_checkpoint("ollama:tiny")


def test_what_is_missing_is_named_with_a_way_out(store, weights):
    with pytest.raises(CheckpointError, match=r"no model.*ollama pull.*OLLAMA_MODELS"):
        open_checkpoint("ollama:tiny")
    ollama_model(store)
    with pytest.raises(UnsupportedError, match="cloud model"):
        open_checkpoint("ollama:tiny")
    with pytest.raises(CheckpointError, match="It has ollama:tiny:latest"):
        open_checkpoint("ollama:tiny:7b")
    ollama_model(store, model=weights)
    next((store / "blobs").iterdir()).unlink()
    with pytest.raises(CheckpointError, match="ollama pull tiny:latest"):
        open_checkpoint("ollama:tiny")


def test_a_digest_cannot_name_a_file_outside_the_store(store):
    manifest = ollama_model(store)
    tiny_gguf(store / "other.gguf")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "../other.gguf"}
    for layers in ([layer], [3], "text"):
        manifest.write_text(json.dumps({"layers": layers}))
        with pytest.raises(CheckpointError, match="no valid mediaType and digest"):
            open_checkpoint("ollama:tiny")
