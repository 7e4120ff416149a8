"""FP8, MXFP8, MXFP4 and NVFP4 folders hold the weights that their makers' libraries read."""

import json

import numpy as np
import pytest
from support.products import identity, product
from support.reference import random_tokens, relative_error
from support.streaming import streamed
from support.tiny import edit_json, tiny_llama

from nybble import LLM
from nybble.backends.cpu.layouts import _store_grouped, store_blocks
from nybble.checkpoints import open_checkpoint
from nybble.errors import CheckpointError

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(**weights):
    group = {"weights": {"type": "float"} | weights, "input_activations": {"num_bits": 8}}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


def fp8(scale_name, block=None, *, exponents=False, stored=lambda scales: scales):
    """A packer for scales of blocks, in which None stands for a whole side."""

    def pack(torch, n_out, n_in):
        height, width = (size or side for size, side in zip(block, (n_out, n_in), strict=True))
        codes = (torch.randn(n_out, n_in) * 90).clamp(-448, 448).to(torch.float8_e4m3fn)
        grid = (-(-n_out // height), -(-n_in // width))
        if exponents:
            kept = torch.randint(115, 119, grid, dtype=torch.uint8)
            scales = kept.view(torch.float8_e8m0fnu).double()
        else:
            kept = scales = (torch.rand(grid) + 1) / 2000
        full = scales.double().repeat_interleave(height, 0).repeat_interleave(width, 1)
        parts = {"weight": codes, scale_name: stored(kept), "input_scale": torch.ones(())}
        return parts, codes.double() * full[:n_out, :n_in]

    return pack


def fp4(codes_name, group, **globals_):
    """`globals_` gives the global scales of a matrix that is to be multiplied by 2^-11."""

    def pack(torch, n_out, n_in):
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        codes = torch.randint(256, (n_out, n_in // 2), dtype=torch.uint8)
        values = unpack_fp4_from_uint8(codes, n_out, n_in).double()
        if group == 32:
            kept = torch.randint(120, 124, (n_out, n_in // 32), dtype=torch.uint8)
            scales = kept.view(torch.float8_e8m0fnu).double()
        else:
            kept = (torch.rand(n_out, n_in // 16) * 100).to(torch.float8_e4m3fn)
            scales = kept.double() / 2048
        parts = {name: torch.tensor([value]) for name, value in globals_.items()}
        parts |= {codes_name: codes, "weight_scale": kept}
        return parts, values * scales.repeat_interleave(group, 1)

    return pack


CASES = {
    "blocks": (FP8, fp8("weight_scale_inv", (128, 128))),
    "one scale": (FP8, fp8("weight_scale_inv", (None, None), stored=lambda s: s.reshape(()))),
    "channels": (compressed(), fp8("weight_scale", (1, None))),
    "flat channels": (MODELOPT, fp8("weight_scale", (1, None), stored=lambda s: s.flatten())),
    "compressed blocks": (compressed(block_structure=[64, 96]), fp8("weight_scale", (64, 96))),
    "modelopt blocks": (
        MODELOPT,
        fp8("weight_scale", (32, 64), stored=lambda scales: scales[:, None, :, None]),
    ),
    "mxfp8": (compressed(), fp8("weight_scale", (1, 32), exponents=True)),
    "mxfp4": (compressed(), fp4("weight_packed", 32)),
    "compressed nvfp4": (compressed(), fp4("weight_packed", 16, weight_global_scale=2048.0)),
    "modelopt nvfp4": (None, fp4("weight", 16, weight_scale_2=1 / 2048)),
    "inkling nvfp4": (
        MODELOPT,
        fp4("weight", 16, weight_amax=1.5, weight_outer_scale_denominator=3072.0),
    ),
}


def write(folder, case, edit=lambda tensors: None):
    """A quantized tiny Llama, and the float64 matrices that it stands for."""
    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    (settings, pack), file = CASES[case], folder / "model.safetensors"
    tiny_llama(folder, **SIZES, quantization_config=settings)
    if settings is None:
        stated = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    tensors, matrices = {name: each.clone() for name, each in load_file(file).items()}, {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, matrices[name] = pack(torch, *tensors.pop(name).shape)
        tensors |= {name.replace("weight", part): parts[part].contiguous() for part in parts}
    edit(tensors)
    save_file(tensors, file)
    return {name: matrix.numpy() for name, matrix in matrices.items()}


def assert_holds(tensor, expected):
    """A product with a scale rounds once."""
    np.testing.assert_allclose(product(tensor, identity(tensor.shape[1])), expected, rtol=2**-23)


@pytest.mark.parametrize("case", CASES)
def test_every_weight_and_the_logits_are_kept(tmp_path, case):
    matrices, tokens = write(tmp_path / "small", case), random_tokens(20)
    with open_checkpoint(tmp_path / "small") as checkpoint:
        for name in [name for name in matrices if ".0." in name]:
            tensor, expected = checkpoint.tensors[name], matrices[name]
            assert_holds(tensor, expected)
            assert_holds(tensor.rows(3, 40).rows(30, 35), expected[33:38])
            assert_holds(tensor.pick_rows(np.arange(1, 40, 2)), expected[1:40:2])
            if "fp4" not in case:
                assert_holds(tensor.rows(3, 35).transposed(), expected[3:35].T)
    twin = tiny_llama(tmp_path / "float", **SIZES, edit=lambda floats: floats.update(matrices))
    with LLM(tmp_path / "small", activations="float") as ours, LLM(twin, quant="none") as floats:
        assert relative_error(ours.logits(tokens), floats.logits(tokens)) < 2e-3


def test_each_expert_of_a_stack_has_its_own_blocks_as_in_transformers(tmp_path):
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    codes, scales = torch.randn(3, 256, 256).to(torch.float8_e4m3fn), torch.rand(3, 2, 2)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales).reshape(-1, 256).numpy()
    tiny_llama(tmp_path, quantization_config=FP8)
    save_file(
        {"e.down_proj": codes, "e.down_proj_scale_inv": scales}, tmp_path / "model.safetensors"
    )
    with open_checkpoint(tmp_path) as checkpoint:
        stack = checkpoint.tensors["e.down_proj"]
        assert stack.shape == (3, 256, 256)
        for start in range(0, 768, 256):
            assert_holds(stack.rows(start, start + 256), expected[start : start + 256])


@pytest.mark.parametrize("case", ["blocks", "channels", "mxfp8", "mxfp4", "modelopt nvfp4"])
def test_a_matrix_takes_at_most_a_tenth_more_than_in_its_file(tmp_path, case):
    import torch
    from safetensors.torch import save_file

    settings, pack = CASES[case]
    parts, _ = pack(torch, 128, 1024)
    tiny_llama(tmp_path, quantization_config=settings or MODELOPT)
    save_file({f"m.{name}": part for name, part in parts.items()}, tmp_path / "model.safetensors")
    with open_checkpoint(tmp_path) as checkpoint:
        tensor = checkpoint.tensors["m.weight"]
        storage = _store_grouped(tensor, tensor.grouped) if tensor.grouped else store_blocks(tensor)
    assert storage.n_bytes <= 1.1 * sum(part.nbytes for part in parts.values())


def _set_first_byte(part, byte):
    def edit(tensors):
        import torch

        tensors[f"model.layers.1.mlp.up_proj.{part}"].view(torch.uint8).view(-1)[0] = byte

    return edit


def _change(part, change):
    def edit(tensors):
        name = f"model.layers.1.mlp.up_proj.{part}"
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed.contiguous()

    return edit


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("blocks", _set_first_byte("weight", 0xFF), "NaN"),
        ("channels", _set_first_byte("weight", 0x7F), "NaN"),
        ("mxfp8", _set_first_byte("weight_scale", 255), "NaN or infinite"),
        ("modelopt nvfp4", _set_first_byte("weight_scale", 0x90), "negative or NaN"),
        ("blocks", _change("weight_scale_inv", lambda scales: None), "lacks its tensor"),
        ("mxfp8", _change("weight_scale", lambda scales: scales[:7]), "7 scales along 192"),
        ("mxfp4", _change("weight_scale", lambda scales: scales[:, :3]), "for 128 inputs"),
        ("compressed nvfp4", _change("weight_global_scale", lambda n: n * 0), "NaN or infinite"),
        ("modelopt nvfp4", _change("weight_scale_2", lambda n: None), "lacks its tensor"),
    ],
)
def test_damage_is_refused_with_the_layer(tmp_path, case, edit, message):
    write(tmp_path, case, edit)
    with pytest.raises(CheckpointError, match=f"up_proj.*{message}"):
        LLM(tmp_path)


@pytest.mark.parametrize("case", ["blocks", "channels", "mxfp4", "modelopt nvfp4"])
def test_a_mixture_streams_with_the_same_bits(tmp_path, case):
    import torch

    def make_experts(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            del tensors[name]
        for stem in (f"model.layers.{layer}.block_sparse_moe" for layer in range(2)):
            tensors[f"{stem}.gate.weight"] = torch.randn(4, 128)
            shapes = {"w1": (192, 128), "w3": (192, 128), "w2": (128, 192)}
            for expert in range(4):
                for role, shape in shapes.items():
                    for part, values in CASES[case][1](torch, *shape)[0].items():
                        tensors[f"{stem}.experts.{expert}.{role}.{part}"] = values

    write(tmp_path, case, make_experts)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    edit_json(tmp_path / "config.json", model_type="mixtral", **experts)
    tokens = random_tokens(12)
    with LLM(tmp_path) as whole, streamed(tmp_path) as llm:
        assert llm.logits(tokens).tobytes() == whole.logits(tokens).tobytes()
