"""`org/name` in the local cache, and `hf://org/name` through huggingface_hub, from a hub on loopback."""

import json
import shutil
import socket

import pytest
import torch
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from support import corpus
from support.cli import ckpt, ckpt_process
from support.hub_models import case, change_weights, weights
from support.stores import serving


def test_an_id_resolves_in_the_local_cache(tmp_path, monkeypatch):
    folder = case("MixtralForCausalLM", tmp_path / "case")
    model = tmp_path / "cache" / "models--org--name"
    shutil.copytree(folder / "base", model / "snapshots/abc1")
    shutil.copytree(folder / "saved", model / "snapshots/abc2")
    (model / "refs").mkdir()
    (model / "refs/main").write_text("abc1")
    (model / "refs/v2").write_text("abc2")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.chdir(folder)
    (folder / "run/config.json").unlink()

    ckpt_process("inspect", "org/name", env={"HF_HUB_CACHE": str(tmp_path / "cache")}).expect(0)
    ckpt("inspect", "org/name/").expect(0)
    ckpt("load-mismatch", "run", "org/name").expect(0)
    ckpt("diff-state", "org/name", "base").expect(0)
    ckpt("diff-state", "org/name@v2", "saved").expect(0)
    for absent in ("org/nmae", "org/name@other", "org/no--id"):
        assert ckpt("inspect", absent, "--json").expect(2).kinds("error") == ["not-found"]
    assert ckpt("restore", "org/name", "--json").expect(2).kinds("error") == ["not-found"]
    # An output is always a path, and from then on that path wins.
    ckpt("convert-zero", "run", "org/name", "--base", "org/name", "--strict").expect(0)
    corpus.assert_same_bits(weights(folder / "org/name"), weights(folder / "saved"))
    ckpt("diff-state", "org/name", "saved").expect(0)


@pytest.mark.parametrize("path", ["org/name", "org/name@v2", "{here}/org/name", "runs/a/b", "../a/b", "runs/b", "b"])
def test_only_what_could_be_an_id_is_pointed_to_the_hub(path, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert ("hf://" in ckpt("inspect", path.format(here=tmp_path)).expect(2).err) == path.startswith("org")


def hub_of(folder, sent):
    """Serves `folder` as org/name, and adds the size of each answer from a weights file to `sent`."""

    @Request.application
    def application(request):
        if request.path.startswith("/org/name/resolve/main/"):
            response = send_file(folder / request.path.rpartition("/")[2], request.environ)
            sent.extend([response.content_length] if request.path.endswith(".safetensors") else [])
            return response
        files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name} for f in folder.iterdir()]
        answers = {"": {"id": "org/name"}, "/tree/main": files}
        answer = answers.get(request.path.removeprefix("/api/models/org/name"))
        return Response(json.dumps(answer), 404 if answer is None else 200)

    return application


def test_a_base_on_the_hub_gives_weights_only_when_they_are_needed(tmp_path):
    folder, sent = case("MixtralForCausalLM", tmp_path), []
    (folder / "run/config.json").unlink()
    (folder / "base/chat_template.jinja").write_text("base's")
    change_weights(folder / "base", lambda tensors: tensors | {"score.weight": torch.ones(2_000_000)})
    command = ["convert-zero", folder / "run", folder / "out", "--base", "hf://org/name", "--strict", "--force"]
    with serving(hub_of(folder / "base", sent)) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        ckpt_process(*command, env=env).expect(0)
        corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved"))
        assert (folder / "out/chat_template.jinja").read_text() == "base's"
        assert 0 < sum(sent) < 300_000

        change_weights(folder / "run", lambda tensors: {k: v for k, v in tensors.items() if ".experts." not in k})
        ckpt_process(*command, "--exclude", "score.*", env=env).expect(0)
    experts = {name: each for name, each in weights(folder / "base").items() if ".experts." in name}
    corpus.assert_same_bits(weights(folder / "out"), weights(folder / "saved") | experts)
    assert sum(sent) < 1_000_000
