"""What a list of layers can express beyond one layer repeated, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.families import CONFIGS, N_POSITIONS, build_reference, save
from support.made_up import with_made_up_block
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.tiny import LLAMA, tiny_llama, write_safetensors

from nybble import LLM
from nybble.backends.cpu.layouts import choose_storage
from nybble.checkpoints import open_checkpoint
from nybble.errors import UnsupportedError
from nybble.models import architectures, build_plan, count_parameters, describe
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.operations import Attend, SelectOutputRows
from nybble.quantize.calibrating import reference_logits
from nybble.quantize.source import check_plain, read_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(N_POSITIONS)


@pytest.fixture
def reshape(monkeypatch):
    """Makes a family's Spec pass through a function."""

    def patch(model_type, change):
        read = architectures.FROM_CONFIG[model_type]
        monkeypatch.setitem(architectures.FROM_CONFIG, model_type, lambda c: change(read(c)))

    return patch


def changed(layer, kind, **changes):
    return layer.map_blocks(kind, lambda block: replace(block, **changes))


def plan_of(folder):
    checkpoint = open_checkpoint(folder)
    return build_plan(describe(checkpoint), checkpoint)


def n_stored(folder):
    return sum(values.size for values in load_file(folder / "model.safetensors").values())


def assert_same_logits(folder, model):
    with LLM(folder, quant="none", activations="float", context=N_POSITIONS) as llm:
        assert relative_error(llm.logits(TOKENS), run_model(model, TOKENS)) < FLOAT_TOLERANCE


def test_layers_may_differ_in_their_heads_and_ffn(tmp_path, reshape):
    config = LLAMA | {"head_dim": 16}
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 1, "intermediate_size": 160}
    model = build_reference(config)
    model.model.layers[1] = build_reference(config | sizes).model.layers[1]
    save(model, tmp_path, config)

    def widen_the_second(spec):
        second = changed(spec.layers[1], Attention, n_heads=8, n_kv_heads=1)
        return replace(spec, layers=(spec.layers[0], changed(second, FeedForward, width=160)))

    reshape("llama", widen_the_second)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("name", ["phi3 partial, short", "mixtral", "falcon 40b"])
def test_a_layer_may_be_visited_again_with_the_same_weights(tmp_path, reshape, name):
    import torch

    config, visits = CONFIGS[name], [0, 1, 1, 0, 1]
    model = build_reference(config)
    save(model, tmp_path, config)
    once = choose_storage(plan_of(tmp_path), "int4")
    unrolled = build_reference(config | {"num_hidden_layers": len(visits)})
    weights = model.state_dict()
    with torch.no_grad():
        for key, values in unrolled.state_dict().items():
            parts = key.split(".")
            if len(parts) > 2 and parts[2].isdigit():
                parts[2] = str(visits[int(parts[2])])
            values.copy_(weights[".".join(parts)])
    reshape(
        config["model_type"],
        lambda spec: replace(spec, layers=tuple(replace(spec.layers[n], number=n) for n in visits)),
    )
    assert_same_logits(tmp_path, unrolled)
    plan = plan_of(tmp_path)
    assert len(plan.slots) == len(visits)
    assert count_parameters(plan) == n_stored(tmp_path)
    assert len(choose_storage(plan, "int4")) == len(once)
    with pytest.raises(UnsupportedError, match="layers that share their weights"):
        check_plain(read_source(open_checkpoint(tmp_path)))


def test_later_layers_may_read_an_earlier_ones_keys_and_values(tmp_path, reshape):
    config = LLAMA | {"num_hidden_layers": 3}
    model = build_reference(config)
    save(model, tmp_path, config)
    path, kept = tmp_path / "model.safetensors", {}
    shared = tuple(f"model.layers.{n}.self_attn.{x}_proj" for n in (1, 2) for x in "kv")
    tensors = {k: v.copy() for k, v in load_file(path).items() if not k.startswith(shared)}
    write_safetensors(path, tensors)
    first, *later = (layer.self_attn for layer in model.model.layers)
    for name in ("k_proj", "v_proj"):
        getattr(first, name).register_forward_hook(lambda m, x, y, n=name: kept.update({n: y}))
        for attention in later:
            getattr(attention, name).register_forward_hook(lambda m, x, y, n=name: kept[n])

    def share(spec):
        sharing = changed(spec.layers[1], Attention, kv_layer=0)
        return replace(spec, layers=(spec.layers[0], sharing, sharing))

    reshape("llama", share)
    assert_same_logits(tmp_path, model)
    plan = plan_of(tmp_path)
    kinds = [type(op) for op in plan.operations]
    assert len(plan.slots) == 1
    assert kinds.index(SelectOutputRows) < kinds.index(Attend)  # A prompt skips the later layers.
    with pytest.raises(UnsupportedError, match="layers that share keys and values"):
        check_plain(read_source(open_checkpoint(tmp_path)))


def test_slots_are_grouped_by_their_window(tmp_path):
    save(build_reference(CONFIGS["gemma3"]), tmp_path, CONFIGS["gemma3"])
    groups = plan_of(tmp_path).cache_groups
    assert [(group.window, len(group.slots)) for group in groups] == [(None, 1), (9, 5)]


def test_an_unknown_operation_is_counted_and_the_quantizer_refuses_it_by_name(tmp_path, reshape):
    added = {
        "model.layers.0.made_up.weight": np.ones((64, 64), "float32"),
        "model.layers.0.made_up.bias": np.ones(64, "float32"),
    }
    checkpoint = open_checkpoint(tiny_llama(tmp_path, edit=lambda tensors: tensors.update(added)))
    reshape("llama", with_made_up_block)
    plan = plan_of(tmp_path)
    assert count_parameters(plan) == n_stored(tmp_path)

    refusal = "quantizer does not support this model's MadeUp operation"
    with pytest.raises(UnsupportedError, match=refusal):
        check_plain(read_source(checkpoint))
    with pytest.raises(UnsupportedError, match="this model's MadeUp operation"):
        next(reference_logits(read_source(checkpoint), np.zeros((1, 1), np.int32), tmp_path, 1))
