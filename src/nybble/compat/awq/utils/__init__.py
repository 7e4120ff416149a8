"""The helpers that scripts import from AutoAWQ."""
