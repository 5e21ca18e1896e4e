"""Every example of the manual runs. Those of one page run in order, in one folder, and share their names."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import corpus
from support.cli import ckpt
from support.examples import run_examples
from support.manual import PAGES, SHELLS, blocks, fenced, make_readers_folder
from support.ranks import free_port, run_ranks


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setenv("PORT", str(free_port()))
    make_readers_folder()


def pages_with(*languages, word="", without=()):
    """The pages whose examples in these languages have `word`, and none of the words `without`."""
    texts = {page: "".join(blocks(page, *languages)) for page in PAGES}
    pages = [page for page, text in texts.items() if text and word in text]
    return [pytest.param(page, id=page.name) for page in pages if not any(each in texts[page] for each in without)]


def run_line(line):
    """A plain `ckpt` command runs in this process, which is quicker. The comment `# exit 1` expects that code."""
    code = 1 if line.endswith("# exit 1") else 0
    words = shlex.split(line, comments=True)
    if words[0] == "ckpt" and not re.search(r"[$|&>;]", line):
        ckpt(*words[1:]).expect(code)
    else:
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True, timeout=300)
        assert done.returncode == code, f"{line}\n{done.stderr}"


def run_page(page):
    for line in filter(None, "".join(blocks(page, *SHELLS)).splitlines()):
        run_line(line)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", pages_with(*SHELLS, without=("torchrun ", "s3://")))
def test_commands_run(page):
    run_page(page)


@pytest.mark.live
@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", pages_with(*SHELLS, word="torchrun "))
def test_commands_run_under_torchrun(page):
    run_page(page)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", pages_with(*SHELLS, word="s3://"))
def test_commands_run_against_a_store(page, monkeypatch):
    from s3fs import S3FileSystem

    from support.s3 import running_s3

    with running_s3() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        s3.upload(Path("examples/run"), "run")
        run_page(page)
        assert "model.safetensors" in s3.contents("release")
    S3FileSystem.clear_instance_cache()


@pytest.mark.usefixtures("readers_folder")
def test_the_demos_commands_run():
    lines = re.findall(r"^show (.*)", (corpus.ROOT / "scripts/demo").read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        run_line(line)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", pages_with("python", without=["deepspeed.initialize"]))
def test_python_runs(page):
    run_examples(page.name, blocks(page, "python"))


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", pages_with("python", word="deepspeed.initialize"))
def test_python_runs_on_a_rank(page):
    run_ranks(run_examples, page.name, blocks(page, "python"), world_size=1, folder=Path.cwd())


def test_the_workflow_runs_the_tested_commands():
    (workflow,) = blocks("docs/recipes.md", "yaml")
    workflow = workflow.replace('"$RUN"', "runs/trainer").replace('"$BASE"', "base-model/")
    assert re.findall(r"run: (ckpt .*)", workflow) == blocks("docs/recipes.md", "bash")[-1].splitlines()


def test_no_example_escapes_by_its_language():
    """The architecture's `py` recipes and the two `yaml` files have tests of their own."""
    elsewhere = {("architecture.md", "py"), ("recipes.md", "yaml"), ("tensor-parallel.md", "yaml")}
    for page in PAGES:
        for language, text in fenced(page):
            assert language in (*SHELLS, "python", "text") or (page.name, language) in elsewhere, page
            assert language != "text" or not re.search(r"^(ckpt|import) ", text, re.MULTILINE), page
