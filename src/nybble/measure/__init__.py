"""Measurements of a model and of the machine, built on LLM."""
