import pytest

from tests.dispatch.fakes import only_when_told


@pytest.fixture(autouse=True)
def _own_cache_and_no_surprise_trials(monkeypatch, tmp_path):
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path))
    only_when_told(monkeypatch)
