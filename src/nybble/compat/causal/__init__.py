"""What the awq and ipex_llm modules share: an LLM that looks like a model of transformers."""

from nybble.compat.causal.model import CausalModel
from nybble.compat.causal.rows import Past

__all__ = ["CausalModel", "Past"]
