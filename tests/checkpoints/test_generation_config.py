import json

import pytest
from support.tiny import edit_json, tiny_gguf, tiny_llama

from nybble.checkpoints import open_checkpoint
from nybble.errors import CheckpointError


def with_generation_config(folder, **settings):
    edit_json(tiny_llama(folder, eos_token_id=2) / "generation_config.json", **settings)
    return open_checkpoint(folder)


@pytest.mark.parametrize(("stated", "ends"), [([3, 7], {2, 3, 7}), (None, {2}), (-1, {2})])
def test_end_tokens_come_from_both_configs(tmp_path, stated, ends):
    assert with_generation_config(tmp_path, eos_token_id=stated).end_tokens == ends


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({"temperature": None}, {}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"repetition_penalty": 1.1, "min_p": 0.1}, {"repeat_penalty": 1.1, "min_p": 0.1}),
        ({"top_k": -1}, {"top_k": 0}),
    ],
)
def test_sampling_defaults_are_what_the_model_states(tmp_path, stated, defaults):
    assert with_generation_config(tmp_path, **stated).sampling_defaults == defaults


def test_config_json_stands_in_for_a_missing_generation_config(tmp_path):
    checkpoint = open_checkpoint(tiny_llama(tmp_path, do_sample=True, top_k=20))
    assert checkpoint.sampling_defaults == {"temperature": 1.0, "top_k": 20}


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "hot"), ("top_p", 2), ("top_k", 0.5), ("eos_token_id", ["</s>"])],
)
def test_a_bad_setting_is_named(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {key} is"):
        with_generation_config(tmp_path, **{key: value})


def test_gguf_states_the_same_things(tmp_path):
    metadata = {
        "tokenizer.ggml.eot_token_id": 9,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
    }
    checkpoint = open_checkpoint(tiny_gguf(tmp_path / "m.gguf", metadata=metadata, eos_token_id=2))
    assert checkpoint.end_tokens == {2, 9}
    assert checkpoint.sampling_defaults == {"temperature": 0.5, "top_k": 20}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_is_read_however_it_was_saved(tmp_path, encoding):
    expected = open_checkpoint(tiny_llama(tmp_path, shards=2, note="é")).config
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert open_checkpoint(tmp_path).config == expected
