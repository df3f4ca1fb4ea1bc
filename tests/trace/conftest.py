import pytest

from evtrain.trace import pack


@pytest.fixture(autouse=True)
def untraced_by_default(monkeypatch):
    for name in ("EVTRAIN_TRACE", *pack._OPTIONS):
        monkeypatch.delenv(name, raising=False)
