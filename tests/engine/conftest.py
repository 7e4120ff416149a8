import pytest
from engine.fake import FakeBackend, fake_llm
from support.tiny import tiny_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("engine"), max_position_embeddings=4096)


@pytest.fixture
def backend():
    return FakeBackend()


@pytest.fixture
def llm(folder, backend):
    with fake_llm(folder, backend) as llm:
        yield llm
