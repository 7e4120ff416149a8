"""A model with a vision tower gets an mmproj file."""

import gguf
import numpy as np
import pytest
from support.gguf_writing import plan_gguf
from support.images import (
    logits_of,
    picture,
    question,
    smol_mmproj,
    tiny_smolvlm,
    tiny_smolvlm_gguf,
)
from support.tiny import edit_json
from support.towers import CASES, Reference
from support.written import quantize

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.errors import InputError
from nybble.quantize.outputs.gguf.projector import find_projector
from nybble.quantize.source import read_source

pytestmark = pytest.mark.slow

MESSAGES = [question(picture(83, 51, 1), "What is it?")]


def tensors_in(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def seen_by(model, **options):
    with LLM(model, quant="none", activations="float", threads=1, **options) as llm:
        return logits_of(llm, MESSAGES, 1)[0]


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"qwen4"}))  # It has the same tower.
def test_each_tower_is_laid_out_as_by_llama_cpp_s_converter(name, tmp_path):
    reference, path = Reference(CASES[name], tmp_path / "model"), tmp_path / "ours.gguf"
    projector = find_projector(read_source(open_checkpoint(reference.folder)))
    projector.write(path, lambda n_bytes: None)
    assert path.stat().st_size == projector.n_bytes
    converted = reference.write_mmproj(tmp_path / "theirs.gguf")
    ours, theirs = tensors_in(path), tensors_in(converted)
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_array_equal(ours[key], values.astype(ours[key].dtype), key)
    logits, expected = (seen_by(reference.folder, mmproj=each) for each in (path, converted))
    assert np.abs(logits - expected).max() < 0.02 * expected.std()  # Its matrices are F16.


def test_each_output_finds_its_own_tower(tmp_path, notices):
    def negate(tensors):
        tensors["model.connector.modality_projection.proj.weight"] *= -1

    folders = {"a": tiny_smolvlm(tmp_path / "a"), "b": tiny_smolvlm(tmp_path / "b", negate)}
    outputs = [quantize(folder, tmp_path / f"{name}.gguf") for name, folder in folders.items()]
    assert any("mmproj-b.gguf" in notice for notice in notices())
    for folder, output in zip(folders.values(), outputs, strict=True):
        expected = seen_by(folder)
        assert np.abs(seen_by(output) - expected).max() < 0.1 * expected.std()


def test_a_gguf_source_s_tower_is_copied(tmp_path):
    model = tiny_smolvlm_gguf(tmp_path / "in" / "smol.gguf")
    original = smol_mmproj(tmp_path / "in" / "tower.gguf")
    quantize(model, tmp_path / "out.gguf")
    assert (tmp_path / "mmproj-out.gguf").read_bytes() == original.read_bytes()


def test_a_file_in_the_way_is_refused_before_any_work_unless_it_is_the_same(tmp_path):
    folder, beside = tiny_smolvlm(tmp_path / "model"), tmp_path / "mmproj-out.gguf"
    beside.write_bytes(b"mine")
    with pytest.raises(InputError, match=r"mmproj-out\.gguf exists already"):
        quantize(folder, tmp_path / "out.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == [beside.name, "model"]
    assert beside.read_bytes() == b"mine"
    beside.unlink()
    quantize(folder, tmp_path / "out.gguf").unlink()
    assert quantize(folder, tmp_path / "out.gguf").exists()


def test_a_tower_that_the_file_would_change_is_left_out_with_a_notice(tmp_path, notices):
    edit_json(tiny_smolvlm(tmp_path) / "preprocessor_config.json", do_image_splitting=False)
    assert find_projector(plan_gguf(tmp_path)[0]) is None
    assert "will read no images" in notices()[0]
    assert "way of splitting images" in notices()[0]
