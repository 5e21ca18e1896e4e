"""`hf://` is not written. The refusal comes before any input is opened, and gives the command that uploads."""

import re
import shlex
from unittest.mock import MagicMock

import pytest
from huggingface_hub import constants
from huggingface_hub.cli import upload

from support import trainers
from support.cli import ckpt


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)


def hinted(*command):
    error = ckpt(*command, "--json").expect(2).json["error"]["problems"][0]
    assert (error["kind"], error["path"][:5]) == ("io", "hf://")
    return shlex.split(re.search("`(.*)`", error["hint"])[1])


@pytest.mark.parametrize(
    "command",
    [
        ("export", "absent", "hf://org/name"),
        ("average", "absent", "gone", "--output", "hf://org/name"),
        ("restore", "absent", "--to", "hf://org/name"),
    ],
)
def test_the_refusal_comes_first(command):
    assert hinted(*command) == ["hf", "upload", "org/name", "OUT"]


def test_a_bucket_has_another_command():
    assert hinted("export", "absent", "hf://buckets/org/name") == ["hf", "sync", "OUT", "hf://buckets/org/name"]


@pytest.mark.follows
@pytest.mark.parametrize(
    ("url", "revision", "path"), [("hf://org/name", None, "."), ("hf://org/name@dev/step 2", "dev", "step 2")]
)
def test_the_hint_uploads_to_that_place(url, revision, path, monkeypatch):
    run, hub = trainers.run_of("verl-fsdp2"), MagicMock()
    words = hinted("export", run, url)
    ckpt("export", run, "OUT").expect(0)
    hub.create_repo.return_value.repo_id = "org/name"
    monkeypatch.setattr(upload, "get_hf_api", lambda **_: hub)
    upload.upload(*words[2:])
    assert hub.create_repo.call_args.kwargs["repo_id"] == "org/name"
    sent = hub.upload_folder.call_args.kwargs
    assert (sent["folder_path"], sent["revision"], sent["path_in_repo"]) == ("OUT", revision, path)
