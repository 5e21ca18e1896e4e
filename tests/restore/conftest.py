import pytest

from ckpt_cli.core.runs import in_progress


@pytest.fixture(autouse=True)
def looks_apart_s(monkeypatch):
    """The real wait, which only the tests of growing saves need."""
    real = in_progress.LOOKS_APART_S
    monkeypatch.setattr(in_progress, "LOOKS_APART_S", 0)
    return real
