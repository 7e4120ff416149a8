"""A folder's tokenizer as GGUF's keys, against the libraries that read the folder."""

import base64
import json
import lzma
import shutil
from types import SimpleNamespace

import pytest
import sentencepiece
import tiktoken
import tokenizers
from support import outside
from support.tiny import edit_json, tiny_llama
from tokenizers import normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Punctuation, Sequence, Split

from nybble.checkpoints import open_checkpoint
from nybble.errors import UnsupportedError
from nybble.quantize.outputs.gguf.vocabulary import tokenizer_keys
from nybble.text import choose_template, tokenizer_from_gguf

pytestmark = pytest.mark.slow

TEXT = (
    "Hello,   world!\n\n  12345 it's they'RE camelCase;\t거북이 🐢 é 中文 x = [1,2];\r\n        end"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(pattern):
    return Sequence(
        [Split(tokenizers.Regex(pattern), "isolated"), ByteLevel(False, use_regex=False)]
    )


SPLITTERS = {  # as in each model's tokenizer.json
    "gpt-2": ByteLevel(False),
    "smollm": Sequence([Digits(True), ByteLevel(False)]),
    "qwen2": split_by(WORDS % ""),
    "llama-bpe": split_by(WORDS % "{1,3}"),
    "falcon": Sequence(
        [
            Punctuation("contiguous"),
            ByteLevel(False),
            Digits(False),
            Split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    ),
}


def convert(folder, n_vocab, architecture="llama"):
    spec = SimpleNamespace(n_vocab=n_vocab, pooler=None)
    metadata = tokenizer_keys(open_checkpoint(folder), architecture, spec)
    return metadata, tokenizer_from_gguf(metadata | {"general.architecture": architecture})


def trained(folder, splitter):
    """A vocabulary that has learnt whatever `splitter` lets it join."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=ByteLevel.alphabet(), special_tokens=["<|im_end|>"], show_progress=False
    )
    backend.train_from_iterator([TEXT, "a 1 23 4567 (the) .the 'S"], trainer)
    backend.add_tokens(["<think>"])
    edit_json(tiny_llama(folder) / "config.json", eos_token_id=0, bos_token_id=None)
    backend.save(str(folder / "tokenizer.json"))
    return backend


@pytest.fixture
def bare(tmp_path):
    """A folder with no tokenizer yet."""
    for path in tiny_llama(tmp_path, eos_token_id=None, bos_token_id=None).glob("tokenizer*"):
        path.unlink()
    return tmp_path


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # its pool would outlive the test


@pytest.mark.parametrize("name", SPLITTERS)
def test_the_split_rule_is_recognized(tmp_path, name, notices):
    theirs = trained(tmp_path, SPLITTERS[name])
    theirs.model.ignore_merges = name == "llama-bpe"
    theirs.save(str(tmp_path / "tokenizer.json"))
    metadata, ours = convert(tmp_path, theirs.get_vocab_size() + 2)
    assert metadata["tokenizer.ggml.pre"] == name
    assert metadata["tokenizer.ggml.token_type"][[0, 1, -3, -2, -1]].tolist() == [3, 1, 4, 5, 5]
    text = f"{TEXT}<think> a<|im_end|>"
    assert ours.encode(text) == theirs.encode(text).ids
    assert not notices()


def test_the_rule_in_the_file_outranks_that_of_the_class(tmp_path):
    theirs = trained(tmp_path, SPLITTERS["smollm"])
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert convert(tmp_path, theirs.get_vocab_size())[0]["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.parametrize("splitter", [split_by(r"\S+\s*"), ByteLevel(False, use_regex=False)])
def test_an_unknown_split_rule_is_refused(tmp_path, splitter):
    n_vocab = trained(tmp_path, splitter).get_vocab_size()
    with pytest.raises(UnsupportedError, match="splits text into words"):
        convert(tmp_path, n_vocab)


def test_a_normalizer_is_refused_unless_it_only_composes_accents(tmp_path, notices):
    backend = trained(tmp_path, SPLITTERS["qwen2"])
    backend.normalizer = normalizers.NFC()
    backend.save(str(tmp_path / "tokenizer.json"))
    convert(tmp_path, backend.get_vocab_size())
    assert "treats combining accents, so" in notices()[0]
    for backend.normalizer in (normalizers.Lowercase(), normalizers.NFKC()):
        backend.save(str(tmp_path / "tokenizer.json"))
        with pytest.raises(UnsupportedError, match="normalizes text"):
            convert(tmp_path, backend.get_vocab_size())


def test_a_template_keeps_named_tokens_that_have_no_key(tmp_path):
    settings = {"image_token": "<|im_start|>", "chat_template": "{{ image_token }}{{ eos_token }}"}
    edit_json(tiny_llama(tmp_path) / "tokenizer_config.json", **settings)
    template = choose_template(None, convert(tmp_path, 260)[1])
    assert template.encode([{"role": "user", "content": "a"}]) == [257, 258]


def test_sentencepiece(bare):
    model = outside.shared("data", "tokenizers", "llama-2", "tokenizer.model")
    shutil.copyfile(model, bare / model.name)
    theirs, (metadata, ours) = (
        sentencepiece.SentencePieceProcessor(str(model)),
        convert(bare, 32000),
    )
    text = TEXT + outside.wiki_text().replace("<unk>", " " * 21)
    assert ours.encode(text) == [1, *theirs.encode(text)]
    assert metadata["tokenizer.ggml.token_type"][:260].tolist() == [2, 3, 3, *[6] * 256, 1]
    assert ours.end_tokens == {2}


def unpack(*parts):
    return lzma.decompress(outside.shared("data", "tokenizers", *parts).read_bytes())


def test_chatglm3(bare):
    model = unpack("chatglm3-6b", "tokenizer.model.xz")
    (bare / "tokenizer.model").write_bytes(model)
    config = outside.shared("data", "tokenizers", "chatglm3-6b", "tokenizer_config.json")
    shutil.copyfile(config, bare / config.name)
    metadata, ours = convert(bare, 65024, "chatglm")
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert ours.encode(TEXT) == [64790, 64792, *theirs.encode(TEXT)]
    assert metadata["tokenizer.chat_template"] == json.loads(config.read_bytes())["chat_template"]
    ends = [metadata[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")]
    assert ends == [2, 64795, 64797]


def test_tiktoken(bare):
    lines = unpack("qwen-7b-chat", "qwen.tiktoken.xz").splitlines()[:4000]
    (bare / "qwen.tiktoken").write_bytes(b"\n".join(lines))
    ranks = {base64.b64decode(word): int(rank) for word, rank in map(bytes.split, lines)}
    theirs = tiktoken.Encoding("", pat_str=WORDS % "", mergeable_ranks=ranks, special_tokens={})
    metadata, ours = convert(bare, 4300, "qwen")
    assert metadata["tokenizer.ggml.pre"] == "qwen2"
    assert ours.encode(TEXT + "<|im_end|>") == [*theirs.encode(TEXT), 4002]
