import pytest

from tests.retrievers.tiny import save_tiny_encoder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFLECTGYM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
