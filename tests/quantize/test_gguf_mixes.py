"""The type of each matrix, against llama-quantize."""

import functools

import pytest
from support.gguf_writing import plan_gguf
from support.tiny import tiny_gguf, tiny_mixtral

from nybble.checkpoints.fields import Fields
from nybble.models import describe_config
from nybble.quantize.outputs.gguf.mixes import choose_type
from nybble.quantize.source import Part

LETTERS = {
    **{"8": "Q8_0", "6": "Q6_K", "5": "Q5_K", "4": "Q4_K", "3": "Q3_K", "n": "IQ4_NL"},
    **{"a": "Q4_0", "b": "Q4_1", "c": "Q5_0", "d": "Q5_1", "f": None},
    **{"2": "Q2_K", "x": "IQ4_XS", "s": "IQ3_S", "t": "IQ3_XXS", "u": "IQ2_S"},
}
# What `llama-quantize --dry-run --imatrix` lists for models of these shapes: a letter for each
# layer, or one for all.
CHOSEN = """
model    quant   head  up  out  value              down
llama    Q8_0    8     8   8    8                  8
llama    Q6_K    6     6   6    6                  6
llama    Q5_K_M  6     5   5    66556556556556666  66556556556556666
llama    Q4_K_M  6     4   4    66446446446446666  66446446446446666
llama    Q4_0    6     a   a    a                  bbaaaaaaaaaaaaaaa
llama    IQ4_NL  6     n   n    5                  n
llama    Q3_K_M  6     3   4    55444444444444444  54444444444444444
llama    IQ4_XS  6     x   x    5                  x
llama    IQ3_S   6     s   s    4                  s
llama    IQ3_XXS 5     t   s    4                  t
llama    Q2_K    6     2   3    4                  3
llama    IQ2_M   5     u   s    4                  ssuuuuuuuuuuuuuuu
narrow   Q8_0    8     8   8    8                  f
narrow   Q6_K    8     8   8    8                  f
narrow   Q5_K_M  8     d   d    88dd8dd8dd8dd8888  f
narrow   Q4_K_M  8     c   c    88cc8cc8cc8cc8888  f
narrow   Q4_0    8     a   a    a                  f
narrow   IQ4_NL  8     n   n    n                  f
narrow   Q3_K_M  8     a   c    ddccccccccccccccc  f
narrow   IQ4_XS  8     n   n    n                  f
narrow   IQ3_S   8     n   n    n                  f
narrow   IQ3_XXS 8     n   n    n                  f
narrow   Q2_K    8     a   a    a                  f
narrow   IQ2_M   8     n   n    n                  f
experts  Q8_0    8     8   8    8                  8
experts  Q6_K    6     6   6    8                  6
experts  Q5_K_M  6     5   5    8                  556
experts  Q4_K_M  6     4   5    8                  446
experts  Q4_0    6     a   a    8                  a
experts  IQ4_NL  6     n   5    8                  n
experts  Q3_K_M  6     3   5    8                  4
experts  IQ4_XS  6     x   5    8                  x
experts  IQ3_S   6     s   5    8                  s
experts  IQ3_XXS 5     t   5    8                  t
experts  Q2_K    6     2   5    8                  3
experts  IQ2_M   5     u   5    4                  u
falcon   Q8_0    8     8   8    8                  8
falcon   Q6_K    8     6   6    6                  6
falcon   Q5_K_M  8     5   5    66556556556556666  66556556556556666
falcon   Q4_K_M  8     4   4    66446446446446666  65445445445445555
falcon   Q4_0    8     a   a    a                  bbaaaaaaaaaaaaaaa
falcon   IQ4_NL  8     n   n    5                  n
falcon   Q3_K_M  8     3   3    55444444444444444  54334334334334444
"""
ROWS = [line.split() for line in CHOSEN.strip().splitlines()[1:]]
ROLES = ("up", "attention_out", "value", "down")
WIDE = {"kind": "F16", "hidden_size": 256, "intermediate_size": 256}
NARROW = {"kind": "F16", "hidden_size": 96, "intermediate_size": 48, "tie_word_embeddings": True}
SIZES = {"vocab_size": 260, "hidden_size": 256, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    makers = {
        "llama": functools.partial(tiny_gguf, **WIDE, num_hidden_layers=17, num_key_value_heads=1),
        "narrow": functools.partial(tiny_gguf, **NARROW, num_hidden_layers=17),
        "experts": functools.partial(tiny_mixtral, **WIDE, num_hidden_layers=3),
    }
    return functools.cache(lambda name: makers[name](tmp_path_factory.mktemp(name) / "model.gguf"))


def expected_types(row, n_layers):
    expert = {"up": 7, "down": 7} if row[0] == "experts" else {}
    types = {Part(None, "head" if row[0] in ("llama", "experts") else "embedding"): row[2]}
    for role, letters in zip(ROLES, row[3:], strict=True):
        for layer in range(n_layers):
            types[Part(layer, role, expert.get(role))] = letters[layer % len(letters)]
    return {part: LETTERS[letter] for part, letter in types.items()}


@pytest.mark.parametrize("row", [row for row in ROWS if row[0] != "falcon"], ids=" ".join)
def test_types_are_those_of_llama_quantize(model, row):
    source, output = plan_gguf(model(row[0]), row[1])
    expected = expected_types(row, source.spec.n_layers)
    assert {part: (grid := output.grid(part)) and grid.kind for part in expected} == expected


def spec_of(**config):
    return describe_config(Fields(SIZES | config, "config.json"))


@pytest.mark.parametrize("row", [row for row in ROWS if row[0] == "falcon"], ids=" ".join)
def test_falcon_has_a_mix_of_its_own(row):
    spec = spec_of(model_type="falcon", num_hidden_layers=17)
    for part, kind in expected_types(row, 17).items():
        assert choose_type(row[1], spec, part, 256, is_head=part.layer is None) == kind


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q3_K_M"])
def test_a_70b_model_gets_more_bits_for_its_values(quant):
    sizes = {"num_hidden_layers": 80, "num_key_value_heads": 2, "intermediate_size": 32}
    spec = spec_of(model_type="llama", **sizes)
    assert choose_type(quant, spec, Part(10, "value"), 256, is_head=False) == "Q5_K"
