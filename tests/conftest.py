"""Fixtures for any test."""

import pytest

from nybble import reporting


@pytest.fixture
def notices(caplog, monkeypatch):
    """A function that returns what nybble has said during the test, even if it said it before."""
    monkeypatch.setattr(reporting, "_said", set())
    return lambda: [record.getMessage() for record in caplog.records if record.name == "nybble"]
