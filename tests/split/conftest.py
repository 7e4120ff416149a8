import pytest
from support.splits import model_maker

from nybble.backends.split import priorities


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return model_maker(tmp_path_factory)


@pytest.fixture
def small_blocks(monkeypatch):
    """A tiny model's whole FFN is less than one real block."""
    monkeypatch.setattr(priorities, "BLOCK_NEURONS", 64)
