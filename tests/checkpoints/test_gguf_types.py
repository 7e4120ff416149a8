"""Whole GGUF models in the smallest types, against the same weights as float32."""

import re
from functools import reduce

import gguf
import numpy as np
import pytest
from support.matrices import encoded_matrix
from support.products import identity, product
from support.reference import FLOAT_TOLERANCE, INT8_TOLERANCE, random_tokens, relative_error
from support.tiny import LLAMA, gguf_metadata, tiny_gguf, tiny_mixtral

from nybble import LLM, NybbleError
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fingerprint import fingerprint
from nybble.checkpoints.gguf import TYPE_NAMES
from nybble.cli.facts import gather_facts

pytestmark = pytest.mark.slow

TOKENS = random_tokens(40)
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
EXPERTS = {"llama.expert_count": 3, "llama.expert_used_count": 2}
TYPE_IDS = {name: number for number, name in TYPE_NAMES.items()} | {"Q2_0_G128": 42}


def write(path, metadata, tensors):
    """Each tensor is (encoding, shape, bytes). The gguf package need not know the encoding."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (gguf_metadata(LLAMA | SIZES) | metadata).items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (encoding, shape, data) in tensors.items():
        writer.add_tensor_info(name, shape, np.dtype("f4"), data.nbytes, TYPE_IDS[encoding])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for *_, data in tensors.values():
            file.write(bytes(-file.tell() % 32) + data.tobytes())
    return path


def floats(values):
    return "F32", np.shape(values), np.asarray(values, "float32")


def draw(tmp_path, encodings, *, experts=False):
    """The tensors of a model whose matrices take the encodings in turn, and their values."""
    rng, tensors, values = np.random.default_rng(0), {}, {}
    options = {"n_experts": 3} if experts else {}
    template = (tiny_mixtral if experts else tiny_gguf)(
        tmp_path / "template.gguf", kind="F32", **SIZES, **options
    )
    for index, stored in enumerate(gguf.GGUFReader(template).tensors):
        name, dense = stored.name, np.array(stored.data)
        shape, deviation, tensors[name] = dense.shape, dense.std(), floats(dense)
        if dense.ndim > 1 and "gate_inp" not in name:
            encoding = encodings[index % len(encodings)]
            size = (np.prod(shape[:-1]), shape[-1])
            matrix, dense = encoded_matrix(rng, encoding, *size, deviation=deviation)
            dense, tensors[name] = dense.reshape(shape), (encoding, shape, matrix.blocks)
            if matrix.row_scales is not None:
                scales = deviation / dense.std() * rng.uniform(0.5, 1.5, shape[:-2] or 1)
                dense = dense / matrix.row_scales.reshape(*shape[:-1], 1)
                scales *= matrix.row_scales.mean()
                dense *= scales.reshape(*shape[:-2], 1, 1)
                tensors[name.replace(".weight", ".scale")] = floats(scales)
                tensors[name.replace(".weight", ".input_scale")] = floats(scales * 7)
        values[name] = dense
    return tensors, values


def logits(path, **options):
    with LLM(path, quant="none", **options) as llm:
        return llm.logits(TOKENS)


def assert_same_model(path, values, metadata):
    twin = write(path.with_name("twin.gguf"), metadata, {n: floats(v) for n, v in values.items()})
    expected = logits(twin, activations="float")
    assert relative_error(logits(path, activations="float"), expected) < FLOAT_TOLERANCE
    assert relative_error(logits(path), expected) < INT8_TOLERANCE


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(
    "encodings",
    [
        "IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M",
        "NVFP4",
        "F8_E4M3",
        "Q1_0 Q2_0 TQ1_0 TQ2_0",
        "Q2_0_G128",
    ],
)
def test_a_model_equals_its_weights_as_floats(tmp_path, encodings, experts):
    tensors, values = draw(tmp_path, encodings.split(), experts=experts)
    metadata = EXPERTS if experts else {}
    assert_same_model(write(tmp_path / "m.gguf", metadata, tensors), values, metadata)


@pytest.mark.parametrize("scales", [[1, 2], [np.nan]])
def test_a_bad_tensor_of_scales_is_named(tmp_path, scales):
    tensors, _ = draw(tmp_path, ["NVFP4"])
    path = write(tmp_path / "m.gguf", {}, tensors | {"blk.0.attn_q.scale": floats(scales)})
    with pytest.raises(NybbleError, match=r"attn_q\.scale' is not a finite scale for each matrix"):
        open_checkpoint(path)


def test_a_scale_stays_with_a_matrix_that_was_quantized_to_another_type(tmp_path):
    tensors, values = draw(tmp_path, ["Q4_0"])
    tensors["blk.0.attn_v.scale"] = floats([1.5])
    values["blk.0.attn_v.weight"] = values["blk.0.attn_v.weight"] * 1.5
    path = write(tmp_path / "m.gguf", {}, tensors)
    assert_same_model(path, values, {})
    with pytest.raises(NybbleError, match="is Q4_0 with a scale, whose weights cannot be skipped"):
        LLM(path, sparsity=0.3)


def test_inspect_counts_the_scales_of_rows_as_memory(tmp_path):
    tensors, _ = draw(tmp_path, ["NVFP4"])
    plain = {name: each for name, each in tensors.items() if not name.endswith("scale")}
    paths = write(tmp_path / "a.gguf", {}, tensors), write(tmp_path / "b.gguf", {}, plain)
    with open_checkpoint(paths[0]) as checkpoint:
        scaled = [t.shape[0] for t in checkpoint.tensors.values() if t.row_scales is not None]
    first, second = (gather_facts(str(path), "none")["weight_bytes"] for path in paths)
    assert first - second == 4 * sum(-(-n_rows // 32) * 32 for n_rows in scaled) > 0


def test_a_matrixs_scale_is_part_of_the_fingerprint(tmp_path):
    tensors, _ = draw(tmp_path, ["NVFP4"])
    digests = set()
    for scale in (1, 2):
        path = write(tmp_path / "m.gguf", {}, tensors | {"output.scale": floats([scale])})
        with open_checkpoint(path) as checkpoint:
            digests.add(fingerprint(checkpoint))
    assert len(digests) == 2


def test_sparsity_is_refused_by_type(tmp_path):
    path = write(tmp_path / "m.gguf", {}, draw(tmp_path, ["IQ3_S"])[0])
    with pytest.raises(NybbleError, match=r"is IQ3_S, whose weights cannot be skipped"):
        LLM(path, sparsity=0.3)


def sylvester(size):
    return reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1)) / size**0.5


def prism_keys(**keys):
    usual = {"version": 1, "block_size": 64, "sign_mode": "identity"}
    usual |= {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
    usual |= {"weight_names": ["blk.0.attn_q.weight"]}
    return {f"prism.hadamard.{key}": value for key, value in (usual | keys).items()}


@pytest.mark.parametrize(
    ("size", "signed", "tied", "experts"), [(128, True, True, False), (8, False, False, True)]
)
def test_a_hadamard_transform_is_undone(tmp_path, size, signed, tied, experts):
    tensors, values = draw(tmp_path, ["Q2_0", "F16", "Q4_K"], experts=experts)
    signs = np.random.default_rng(1).choice([-1, 1], 256) if signed else np.ones(256, int)
    if tied:
        del tensors["output.weight"], values["output.weight"]
    # K keeps its plain inputs, which it must not share with Q and V.
    names = [n for n, v in values.items() if v.ndim > 1 and not re.search("attn_k|gate_inp", n)]
    for name in names:
        runs = values[name].reshape(-1, size) @ sylvester(size)
        values[name] = runs.reshape(values[name].shape) * signs
    names.remove("token_embd.weight")
    keys = {"weight_names": names, "inverse_weight_names": ["token_embd.weight"]}
    if signed:
        keys |= {"sign_mode": "explicit", "sign_widths": [128, 256]}
        keys |= {"sign_values": [1] * 128 + signs.tolist()}
    metadata = EXPERTS if experts else {}
    keys = prism_keys(version=1 + tied, tied_output=tied, block_size=size, **keys)
    assert_same_model(write(tmp_path / "m.gguf", metadata | keys, tensors), values, metadata)


def test_a_delta_layers_value_heads_are_regrouped_for_the_transform(tmp_path):
    name, rng = "blk.0.ssm_out.weight", np.random.default_rng(0)
    stored = rng.standard_normal((5, 96))
    keys = prism_keys(weight_names=[name], block_size=32, gdn_v_grouped=True)
    keys |= {"llama.ssm.time_step_rank": 6, "llama.ssm.group_count": 2}
    by_key_head = (stored.reshape(-1, 32) @ sylvester(32)).reshape(5, 6, 16)
    expected = by_key_head[:, [0, 3, 1, 4, 2, 5]].reshape(5, 96)  # Heads alternate key heads.
    with open_checkpoint(write(tmp_path / "m.gguf", keys, {name: floats(stored)})) as checkpoint:
        result = product(identity(96), checkpoint.tensors[name])
    np.testing.assert_allclose(result, expected.T, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("version", {"version": 3}),
        ("version", {"version": None}),
        ("transform", {"transform": "paley"}),
        ("block_size", {"block_size": 48}),
        ("block_size", {"block_size": 512}),
        ("weight_names", {"weight_names": ["blk.9.attn_q.weight"]}),
        ("weight_names", {"weight_names": ["blk.0.attn_norm.weight"]}),
        ("inverse_weight_names", {"inverse_weight_names": [1, 2]}),
        ("tied_output", {"tied_output": True}),
        ("sign_widths", {"sign_mode": "explicit", "sign_widths": [2], "sign_values": [1, 1]}),
        ("sign_values", {"sign_mode": "explicit", "sign_widths": [256], "sign_values": [1, 0]}),
        ("seed", {"seed": 7}),
    ],
)
def test_a_hadamard_key_that_is_not_understood_is_named(tmp_path, key, keys):
    tensors = {"blk.0.attn_q.weight": floats(np.ones((2, 256)))}
    tensors["blk.0.attn_norm.weight"] = floats(np.ones(256))
    with pytest.raises(NybbleError, match=rf"prism\.hadamard\.{key} is"):
        open_checkpoint(write(tmp_path / "m.gguf", prism_keys(**keys), tensors))
