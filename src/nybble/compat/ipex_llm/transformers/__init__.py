"""ipex-llm's Auto classes."""

from nybble.compat.ipex_llm.transformers.auto import AutoModel, AutoModelForCausalLM

__all__ = ["AutoModel", "AutoModelForCausalLM"]
