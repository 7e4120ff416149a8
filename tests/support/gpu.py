"""The adapter for GPU tests. A test skips without one, but fails under CI=true.

Outside tests/gpu, import the fixture by name.
"""

import os
from dataclasses import replace

import pytest

from nybble.errors import NybbleError
from support.outside import absent


def find_adapter():
    """The software adapter, unless NYBBLE_GPU names another."""
    from nybble.backends.gpu.adapters import choose_adapter

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NYBBLE_GPU", os.environ.get("NYBBLE_GPU") or "software")
        try:
            return choose_adapter()
        except NybbleError as error:
            reason = f"needs a GPU adapter: {error}"
    return absent(reason)


@pytest.fixture
def adapter(monkeypatch):
    """Also makes it the one that device="gpu" chooses."""
    monkeypatch.setenv("NYBBLE_GPU", os.environ.get("NYBBLE_GPU") or "software")
    return find_adapter()


def limited(adapter, **capabilities):
    """The same adapter, claiming less."""
    return replace(adapter, capabilities=replace(adapter.capabilities, **capabilities))
