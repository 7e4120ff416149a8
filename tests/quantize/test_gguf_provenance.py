"""A GGUF file says how it was made, and keeps the licence."""

from importlib import metadata

import gguf
import pytest
from support.fake_hub import NAME, fake_hub
from support.gguf_writing import write_q8_0
from support.tiny import tiny_llama
from support.written import quantize

KEYS = gguf.Keys.General
CARD = "---\nlicense: other\nlicense_name: qwen\nlicense_link: LICENSE\ntags: [a]\n---\n# Model\n"
FROM_CARD = {KEYS.LICENSE: "other", KEYS.LICENSE_NAME: "qwen", KEYS.LICENSE_LINK: "LICENSE"}
TEXT = "\n  Tiny Licence — 1.0\n\nDo as you like.\n"


def keys_of(path, start):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith(start)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"README.md": CARD.encode()}, FROM_CARD),
        ({"README.md": CARD.replace("\n", "\r\n").encode("utf-8-sig")}, FROM_CARD),
        ({"README.md": CARD.encode("utf-16")}, FROM_CARD),
        ({"README.md": b"---\nlicense:\n- mit\n- cc0-1.0\n---"}, {KEYS.LICENSE: "mit,cc0-1.0"}),
        ({"README.md": b"# Model\n---\nlicense: mit\n---\n"}, {}),
        ({"README.md": b"---\nlicense: [mit\n---\n"}, {}),
        (
            {"LICENSE.txt": TEXT.encode()},
            {
                KEYS.LICENSE: "other",
                KEYS.LICENSE_NAME: "Tiny Licence — 1.0",
                "general.license.text": TEXT,
            },
        ),
        (
            {"README.md": CARD.encode(), "LICENSE": TEXT.encode()},
            FROM_CARD | {"general.license.text": TEXT},
        ),
    ],
)
def test_the_licence_is_kept(files, expected, tmp_path):
    folder = tiny_llama(tmp_path / "model")
    for name, data in files.items():
        (folder / name).write_bytes(data)
    assert keys_of(write_q8_0(folder, tmp_path / "out.gguf"), KEYS.LICENSE) == expected


@pytest.mark.slow
def test_the_method_and_the_version_are_recorded(tmp_path):
    path = quantize(tiny_llama(tmp_path / "model"), tmp_path / "out.gguf", method="gptq")
    assert keys_of(path, (KEYS.QUANTIZED_BY, "quantize.")) == {
        KEYS.QUANTIZED_BY: f"nybble {metadata.version('nybble')}",
        "quantize.method": "gptq",
    }


@pytest.mark.slow
def test_a_hub_model_s_licence_is_fetched_once(tmp_path, monkeypatch):
    with fake_hub(tmp_path, monkeypatch) as hub:
        (tiny_llama(hub.folder) / "README.md").write_text(CARD)
        (hub.folder / "LICENSE.txt").write_bytes(TEXT.encode())
        keys = keys_of(quantize(NAME, tmp_path / "first.gguf"), KEYS.LICENSE)
        assert keys == FROM_CARD | {"general.license.text": TEXT}
        n_requests = hub.n_requests
        quantize(NAME, tmp_path / "second.gguf")
        assert hub.n_requests == n_requests
