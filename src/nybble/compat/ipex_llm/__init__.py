"""Stands in for ipex-llm. See docs/migrating.md."""

from nybble.compat.ipex_llm.optimize import optimize_model

__all__ = ["optimize_model"]
