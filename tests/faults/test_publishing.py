"""Outputs appear whole or not at all, whatever happens and whenever."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import stat
import tempfile
import types

import pytest

import ckpt_cli
from ckpt_cli.core.io import system
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.stream.engine import read_checked
from support import corpus
from support.cli import ckpt, ckpt_process
from support.faults import at_operation, disk_full_at, killed_at

OLD, NEW = corpus.source("z2-bf16-w3"), corpus.source("z3-bf16-w3")
SHARDED = ["--max-shard-size", "1400"]


def weights(path):
    return {name: read_checked(each.data) for name, each in ckpt_cli.open_checkpoint(path).tensors.items()}


@pytest.mark.parametrize("interrupted_at", [killed_at, disk_full_at])
@pytest.mark.parametrize(
    ("name", "old_flags", "new_flags"),
    [
        ("out.pt", None, []),
        ("out.safetensors", [], []),
        ("out", None, SHARDED),
        ("out", "empty", SHARDED),
        ("out", [], SHARDED),
        ("out", SHARDED, []),
        ("out", SHARDED, SHARDED),
        ("out", SHARDED, [*SHARDED, "--format", "torch"]),
    ],
)
def test_interruption_at_every_file_operation(interrupted_at, name, old_flags, new_flags, tmp_path):
    start, clean, work = tmp_path / "start", tmp_path / "clean", tmp_path / "work"
    start.mkdir()
    has_old = isinstance(old_flags, list)
    if has_old:
        ckpt("convert-zero", OLD, start / name, *old_flags).expect(0)
    if name == "out" and old_flags is not None:
        (start / name).mkdir(exist_ok=True)
        (start / name / "README.md").write_text("the user's")
    flags = [*new_flags, "--jobs", "1", "--quiet", *["--force"] * has_old]
    shutil.copytree(start, clean)
    ckpt("convert-zero", NEW, clean / name, *flags).expect(0)
    whole = [weights(NEW), *[weights(OLD)] * has_old]
    for number in itertools.count():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(start, work)
        if not interrupted_at(number, "convert-zero", NEW, work / name, *flags):
            break
        is_published = has_old or (work / name).is_file() or any(work.glob(f"{name}/*.index.json"))
        assert not is_published or weights(work / name) in whole, number
        ckpt("convert-zero", NEW, work / name, *flags, "--no-fsync", *["--force"] * is_published).expect(0)
        assert corpus.snapshot(work) == corpus.snapshot(clean), number
    assert number >= 5


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_nothing(stop, tmp_path):
    prelude = (
        "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler); real = os.pwrite\n"
        f"os.pwrite = lambda *args: (os.kill(os.getpid(), {int(stop)}), setattr(os, 'pwrite', real)) and real(*args)"
    )
    ckpt_process("convert-zero", NEW, tmp_path / "a" / "out", *SHARDED, prelude=prelude).expect(130)
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("lock_error", [None, errno.ENOSYS])
def test_two_runs_onto_one_target(lock_error, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(lock_error, "no locks on this mount")

    if lock_error:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with Transaction(tmp_path / "out.pt") as first:
        (first.work / "half").write_text("written")
        assert ckpt("convert-zero", NEW, tmp_path / "out.pt", "--force", "--json").expect(2).kinds("error") == [
            "target-busy"
        ]
        assert (first.work / "half").exists()
    assert killed_at(6, "convert-zero", NEW, tmp_path / "out.pt", "--jobs", "1")
    ckpt("convert-zero", NEW, tmp_path / "out.pt", "--force").expect(0)
    assert os.listdir(tmp_path) == ["out.pt"]


def test_nothing_is_written_without_a_lock(tmp_path, monkeypatch):
    def unreachable(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unreachable)
    error = ckpt("convert-zero", NEW, tmp_path / "out.pt", "--json").expect(2).json["error"]
    assert (error["kind"], "local_lock=flock" in error["hint"]) == ("io", True)
    assert not (tmp_path / "out.pt").exists()


def test_a_link_in_the_place_of_the_work_folder_is_not_cleared(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("mine")
    Transaction(tmp_path / "out.pt").root.symlink_to("mine")
    assert ckpt("convert-zero", NEW, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["unsafe-path"]
    assert corpus.snapshot(tmp_path / "mine") == {"notes.txt": b"mine"}


def test_a_target_that_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch):
    at_operation(monkeypatch, 0, lambda: (tmp_path / "out.pt").write_text("theirs"), ["pwrite"])
    assert ckpt("convert-zero", NEW, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["exists"]
    assert corpus.snapshot(tmp_path) == {"out.pt": b"theirs"}


@pytest.mark.parametrize(
    "change", [lambda path: path.write_bytes(path.read_bytes()), lambda path: os.truncate(path, 99), os.unlink]
)
@pytest.mark.parametrize("moment", ["preallocate", "fsync"])
def test_a_source_that_changes_while_it_is_read(change, moment, tmp_path, monkeypatch):
    run = corpus.copy_of("z3-bf16-w2-python-writer", tmp_path)  # no CRCs to give it away
    at_operation(monkeypatch, 0, lambda: change(corpus.only(run, "*rank_1*optim*")), [moment])
    assert ckpt("convert-zero", run, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["source-changed"]
    assert os.listdir(tmp_path) == ["run"]


def test_outputs_never_touch_inputs(tmp_path, monkeypatch):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    monkeypatch.chdir(run)
    ckpt("convert-zero", ".", "out/").expect(0)
    os.symlink("out/model.safetensors", "link.safetensors")
    os.symlink("best", "linked-tag")
    before = corpus.snapshot(run)
    for source, out, kind in [
        (".", "global_step10/out.pt", "inside-tag"),
        (".", "best/mp_rank_00_model_states.pt", "inside-tag"),
        (".", "linked-tag/deeper/out", "inside-tag"),
        (".", "latest", "exists"),
        ("out", "out", "output-is-input"),
        ("link.safetensors", "out/model.safetensors", "output-is-input"),
    ]:
        assert ckpt("convert-zero", source, out, "--force", "--json").expect(2).kinds("error") == [kind]
    assert corpus.snapshot(run) == before


def test_a_lightning_folder_is_never_replaced_by_its_file(tmp_path):
    folder = corpus.copy_of("lightning-z2", tmp_path) / "epoch=0-step=3.ckpt"
    assert "may not replace it" in ckpt("convert-zero", folder, folder, "--force").expect(2).err


def test_a_folders_own_config_is_replaced_only_by_force(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    source = corpus.source("hf-llama-z3")
    assert ckpt("convert-zero", source, tmp_path, "--json").expect(2).kinds("error") == ["exists"]
    assert (tmp_path / "config.json").read_text() == "{}"
    ckpt("convert-zero", source, tmp_path, "--force", "--strict").expect(0)
    assert "float32" in (tmp_path / "config.json").read_text()


def test_a_new_config_never_lies_beside_the_old_weights(tmp_path, monkeypatch):
    """A loader prefers one file to an index, so the old weights count until that file is gone."""
    source, out, real, moments = corpus.source("hf-llama-z3"), tmp_path / "out", os.replace, set()
    ckpt("convert-zero", source, out, "--dtype", "bf16").expect(0)

    def replace(*paths):
        real(*paths)
        moments.add(((out / "model.safetensors").exists(), "bfloat16" in (out / "config.json").read_text()))

    monkeypatch.setattr(os, "replace", replace)
    ckpt("convert-zero", source, out, "--max-shard-size", "10KB", "--force").expect(0)
    assert moments == {(True, True), (False, True), (False, False)}


def test_a_folder_in_the_place_of_a_models_file_is_not_removed(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    (tmp_path / "model.safetensors/notes.txt").write_text("mine")
    before = corpus.snapshot(tmp_path)
    ckpt("convert-zero", NEW, tmp_path, "--force").expect(2)
    assert corpus.snapshot(tmp_path) == before


def test_too_little_disk_is_known_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=10**6, free=1000))
    monkeypatch.setattr(system, "write_at", None)
    assert "1 KB are free" in ckpt("convert-zero", NEW, tmp_path / "out.pt").expect(2).err
    assert not os.listdir(tmp_path)


def test_no_write_permission(tmp_path):
    run = corpus.copy_of("z2-bf16-w3", tmp_path)
    ckpt("convert-zero", run, tmp_path / "warm.pt", "--dry-run").expect(0)  # so that the child has nothing to import
    tmp_path.chmod(0o555)
    with tempfile.TemporaryDirectory() as read_only:  # no other user may even reach tmp_path from the root
        os.chmod(read_only, 0o555)
        child = os.fork()
        if not child:
            try:
                os.chdir(tmp_path)
                if os.geteuid() == 0:  # permissions do not bind root
                    os.setuid(65534)
                error = ckpt("convert-zero", "run", f"{read_only}/out.pt", "--dry-run", "--json").json["error"]
                os._exit((error["kind"], error["path"]) != ("permission", read_only))
            finally:
                os._exit(2)
        status = os.waitpid(child, 0)[1]
    tmp_path.chmod(0o755)
    assert status == 0


def test_a_dry_run_says_that_the_output_exists(tmp_path):
    (tmp_path / "out.pt").write_text("theirs")
    assert ckpt("convert-zero", NEW, tmp_path / "out.pt", "--dry-run", "--json").expect(2).kinds("error") == ["exists"]


@pytest.mark.parametrize("operation", ["mkdir", "replace"])
def test_a_failed_step_names_the_output_and_not_the_work_folder(operation, tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), "elsewhere")

    at_operation(monkeypatch, 0, fail, [operation])
    error = ckpt("convert-zero", NEW, tmp_path / "out.pt", "--json").expect(2).json["error"]
    assert (error["kind"], error["path"]) == ("io", str(tmp_path / "out.pt"))
    assert not os.listdir(tmp_path)


def test_a_file_that_the_disk_cuts_short_is_not_published(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: stat.S_ISREG(os.fstat(fd).st_mode) and os.ftruncate(fd, 2000))
    assert ckpt("convert-zero", NEW, tmp_path / "out.safetensors", "--json").expect(2).kinds("error") == ["corrupt"]
    assert not os.listdir(tmp_path)


def test_modes_follow_the_umask_and_outputs_are_synced(tmp_path, monkeypatch):
    synced, real, before = [], os.fsync, os.umask(0o027)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino) or real(fd))
    try:
        ckpt("convert-zero", NEW, tmp_path / "quick", "--no-fsync").expect(0)
        assert not synced
        ckpt("convert-zero", NEW, tmp_path / "out", *SHARDED).expect(0)
    finally:
        os.umask(before)
    paths = [tmp_path / "out", *(tmp_path / "out").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o750, 0o640}
    assert {path.stat().st_ino for path in [tmp_path, *paths]} == set(synced)


def test_long_names_that_begin_alike_do_not_share_a_lock(tmp_path):
    busy, free = (tmp_path / f"{'lr2e-5-' * 30}{step}.pt" for step in (1000, 2000))
    with Transaction(busy):
        ckpt("convert-zero", corpus.source("z2-bf16-w3"), free).expect(0)
        refused = ckpt("convert-zero", corpus.source("z2-bf16-w3"), busy, "--json").expect(2)
    assert refused.kinds("error") == ["target-busy"]
