"""llama-cpp-python's high-level interface, on nybble. See docs/migrating.md."""

from nybble.compat.llama_cpp import llama_chat_format as llama_chat_format
from nybble.compat.llama_cpp.llama import *  # noqa: F403
from nybble.compat.llama_cpp.llama_cpp import *  # noqa: F403
from nybble.compat.llama_cpp.llama_types import *  # noqa: F403

__version__ = "0.3.38"  # the release whose interface this follows
