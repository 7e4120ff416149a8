"""The places where other programs keep their models. They are only read, and never asked."""
