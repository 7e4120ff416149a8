"""Helpers shared by the tests: outside data, tiny models and reference arithmetic."""
