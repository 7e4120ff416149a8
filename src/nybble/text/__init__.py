"""Text to tokens and back: tokenizers, chat templates, stop strings and text files."""

from nybble.text.detokenizer import Detokenizer
from nybble.text.files import decode_text, read_text_file
from nybble.text.folder import tokenizer_from_folder
from nybble.text.gguf import tokenizer_from_gguf
from nybble.text.named_templates import NAMED_TEMPLATES
from nybble.text.stops import StopStrings
from nybble.text.template import ChatTemplate, choose_template
from nybble.text.tokenizer import Tokenizer

__all__ = [
    "NAMED_TEMPLATES",
    "ChatTemplate",
    "Detokenizer",
    "StopStrings",
    "Tokenizer",
    "choose_template",
    "decode_text",
    "read_text_file",
    "tokenizer_from_folder",
    "tokenizer_from_gguf",
]
