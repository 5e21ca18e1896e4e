import pytest

from ckpt_cli.core.restore import growth


@pytest.fixture(autouse=True)
def looks_apart_s(monkeypatch):
    """The real wait, which only the tests of growing saves need."""
    real = growth.LOOKS_APART_S
    monkeypatch.setattr(growth, "LOOKS_APART_S", 0)
    return real
