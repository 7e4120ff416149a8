"""Fixtures for any test."""

import signal

import pytest

from nybble import reporting


@pytest.fixture
def notices(caplog, monkeypatch):
    """A function that returns what nybble has said during the test, even if it said it before."""
    monkeypatch.setattr(reporting, "_said", set())
    return lambda: [record.getMessage() for record in caplog.records if record.name == "nybble"]


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would every process that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
