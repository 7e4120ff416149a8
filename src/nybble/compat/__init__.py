"""Modules that stand in for llama-cpp-python, AutoAWQ and ipex-llm. See docs/migrating.md."""
