import pytest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ckpt_cli.core.runs.in_progress.LOOKS_APART_S", 0)
