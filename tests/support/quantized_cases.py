"""The variants that the shared checkpoints lack: arguments for `write_quantized`, by name."""

from support.quantized import awq, compressed, compressed_settings, gptq, nf4, write_quantized

# Neither 48, 64 nor 128 divides 160, and 64 and 128 do not divide 96.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
V2 = GPTQ | {"checkpoint_format": "gptq_v2"}
GPTQMODEL = GPTQ | {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}
LATER_GPTQMODEL = GPTQ | {"bits": 3, "meta": {"quantizer": ["gptqmodel:5.0.0"]}}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_CHANNEL = {"num_bits": 8, "strategy": "channel", "group_size": None}
_OLD_AWQ = {"zero_point": True, "q_group_size": 64, "w_bit": 4}
_DYNAMIC = {r"-:.*0\.mlp\.down": {}, r"+:.*up_proj": {"bits": 8, "group_size": -1}}

CASES = {
    "awq-gemm": (awq(extremes=0.05), AWQ),
    "awq-gemm-64": (awq(group=64), AWQ | {"group_size": 64, "version": "GEMM"}),
    "awq-gemm-row": (awq(group=-1, dtype="bfloat16"), AWQ | {"group_size": -1}),
    "awq-gemv": (awq("gemv", extremes=0.05), AWQ | {"version": "gemv"}),
    "awq-old-gemm": (awq("gemm", 64), _OLD_AWQ, {"file": "quant_config.json"}),
    "awq-old-gemv": (awq("gemv", 64), _OLD_AWQ, {"file": "quant_config.json"}),
    "awq-mixed": (awq(), AWQ, {"others": {"0.mlp.down_proj": None, "k_proj": None}}),
    "gptq-2": (gptq(2, zeros="words", extremes=0.05), GPTQMODEL | {"bits": 2}),
    "gptq-2-sym": (gptq(2, sym=True), GPTQ | {"bits": 2, "sym": True}),
    "gptq-3-fields": (gptq(3), GPTQ | {"bits": 3}),
    "gptq-3-triples": (gptq(3, zeros="triples", extremes=0.05), GPTQMODEL | {"bits": 3}),
    "gptq-3-triples-unsigned": (
        gptq(3, zeros="triples", sym=True),
        GPTQ | {"bits": 3, "sym": True},
    ),
    "gptq-3-later-fields": (gptq(3, extremes=0.02), LATER_GPTQMODEL),
    "gptq-3-later-triples": (gptq(3, zeros="triples", extremes=0.02), LATER_GPTQMODEL),
    "gptq-3-order": (
        gptq(3, 48, zeros="v2", order=True),
        V2 | {"bits": 3, "group_size": 48, "desc_act": True},
    ),
    "gptq-4-borrows": (gptq(zeros="words", extremes=0.1), GPTQMODEL),
    "gptq-4-order": (gptq(order=True), GPTQ | {"desc_act": True}),
    "gptq-8-borrows": (gptq(8, zeros="words", extremes=0.05), GPTQMODEL | {"bits": 8}),
    "gptq-row": (gptq(group=-1, g_idx=False), GPTQ | {"group_size": -1}),
    "gptq-16": (gptq(group=16, dtype="bfloat16"), GPTQ | {"group_size": 16}),
    "gptq-48": (gptq(group=48, dtype="float32", g_idx=False), GPTQ | {"group_size": 48}),
    "gptq-64-order": (gptq(group=64, order=True), GPTQ | {"group_size": 64, "desc_act": True}),
    "gptq-v2": (gptq(zeros="v2", extremes=0.05), V2, {"file": "quantize_config.json"}),
    "gptq-old": (gptq(sym=True), {"bits": 4, "group_size": 32}, {"file": "quantize_config.json"}),
    "gptq-head": (gptq(8), GPTQ | {"bits": 8, "lm_head": True}, {"others": {"lm_head": gptq(8)}}),
    "gptq-mixed": (
        gptq(),
        GPTQ | {"dynamic": _DYNAMIC | {r".*k_proj": {"bits": 3}, r".*v_proj": {"desc_act": True}}},
        {
            "others": {
                "0.mlp.down_proj": None,
                "up_proj": gptq(8, -1, g_idx=False),
                "k_proj": gptq(3),
                "v_proj": gptq(order=True),
            }
        },
    ),
    "w4a16-zeros": (
        compressed(sym=False, extremes=0.05, dtype="bfloat16"),
        compressed_settings({"symmetric": False}),
        {"others": {"lm_head": compressed(sym=False)}},
    ),
    "w4a16-order": (compressed(order=True), compressed_settings({"actorder": "group"})),
    "w8a16": (compressed(8, -1, dtype="float32"), compressed_settings(_CHANNEL)),
    "w8a16-bytes": (
        compressed(8, sym=False, packed=False, extremes=0.05),
        compressed_settings({"num_bits": 8, "symmetric": False}, format="int-quantized"),
    ),
    "w8a16-tensor": (
        compressed(8, -1, packed=False, one_scale=True),
        compressed_settings(_CHANNEL | {"strategy": "tensor"}, format="int-quantized"),
    ),
    "w4a16-w8a16": (
        compressed(),
        compressed_settings({}, _CHANNEL | {"symmetric": False}),
        {"others": {"gate_proj": compressed(8, -1, sym=False)}},
    ),
    "nf4": (nf4(32), NF4),
    "nf4-across-rows": (nf4(64), NF4),
    "nf4-double": (nf4(32, double=True), NF4 | {"bnb_4bit_use_double_quant": True}),
}


def write_case(folder, name, **config):
    packer, settings, *more = CASES[name]
    return write_quantized(folder, packer, settings, **dict(*more), **SIZES | config)
