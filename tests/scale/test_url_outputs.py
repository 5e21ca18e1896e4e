"""Whatever request fails, and whenever a run dies, a URL holds the whole old output or the whole new one.

`scripts/check-stores` tries every fault on every change, also with s3fs, gcsfs and adlfs. It sets CKPT_TEST_STORES
to a list such as "close abfs=PORT".
"""

import functools
import itertools
import json
import os
import threading
import uuid

import fsspec
import numpy as np
import pytest
import typer
from safetensors.numpy import load, save_file

from ckpt_cli import CkptError
from ckpt_cli.core.io import retry, upload
from ckpt_cli.core.io.remote import location_of
from support import corpus, stores, synthetic
from support.cli import ckpt

ASKED = os.environ.get("CKPT_TEST_STORES", "").split()
REAL = dict(each.split("=") for each in ASKED if "=" in each)
INDEX = "model.safetensors.index.json"
SHARDED, WHOLE = ["--max-shard-size", "2KB"], []
# The name below the prefix; the flags of the old output, if there is one; and those of the new.
CHANGES = {
    "first shards": ("", None, SHARDED),
    "shards over shards": ("", SHARDED, SHARDED),
    "shards over a file": ("", WHOLE, SHARDED),
    "a file over shards": ("", SHARDED, WHOLE),
    "first file": ("/model.safetensors", None, WHOLE),
    "file over file": ("/model.safetensors", WHOLE, WHOLE),
}
OLD, NEW = 1, 2
FAULTS = list(itertools.product(CHANGES, ["one refusal", "answer lost", "store gone"]))
TELLING_FAULTS = [("first shards", "store gone"), ("shards over shards", "answer lost")]


@pytest.fixture(scope="module", autouse=True)
def commands_built_once():
    """Building them is most of the time of a small run, and there are hundreds here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture(scope="module", params=[each.partition("=")[0] for each in ASKED] or ["commit", "close", "write"])
def any_store(request):
    if request.param in REAL:
        with stores.real_store(request.param, int(REAL[request.param])) as store:
            yield store
    else:
        yield stores.small_store(request.param)


@pytest.fixture
def store(any_store, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY_S", 0)
    any_store.on_change = lambda has_happened: None
    return any_store


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    found = {value: tmp_path_factory.mktemp("source") for value in (OLD, NEW)}
    for value, folder in found.items():
        save_file({name: np.full(400, value, np.float32) for name in "ab"}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"value": value}))
    return found


def model_in(files):
    """Which model a loader finds, or None. It must be all of one."""
    if "model.safetensors" in files:
        tensors = load(files["model.safetensors"])
    elif INDEX in files:
        tensors = {key: load(files[name])[key] for key, name in json.loads(files[INDEX])["weight_map"].items()}
    else:
        return None
    assert sorted(tensors) == ["a", "b"]
    (value,) = np.unique(np.concatenate(list(tensors.values())))
    return value


class Job:
    """One change of an output, at a place of its own."""

    def __init__(self, store, sources, change):
        name, old_flags, flags = CHANGES[change]
        self.store, self.prefix, self.before = store, f"{uuid.uuid4().hex} [1]", None
        url = f"{store.root}/{self.prefix}{name}"
        if old_flags is not None:
            ckpt("convert-zero", sources[OLD], url, *old_flags).expect(0)
            self.before, flags = OLD, [*flags, "--force"]
        self.command = ["convert-zero", sources[NEW], url, *flags]

    def run(self, on_change=lambda has_happened: None):
        self.store.on_change = on_change
        try:
            return ckpt(*self.command)
        finally:
            self.store.on_change = lambda has_happened: None

    def files(self):
        return self.store.contents(self.prefix)


def local_output(sources, change, folder):
    name, _, flags = CHANGES[change]
    ckpt("convert-zero", sources[NEW], f"{folder}{name}", *flags).expect(0)
    return corpus.snapshot(folder)


@pytest.mark.parametrize("change", CHANGES)
def test_at_every_moment_one_whole_model_is_there(change, store, sources, tmp_path):
    job, moments = Job(store, sources, change), []
    job.run(lambda has_happened: has_happened and moments.append(job.files())).expect(0)
    assert [model for model, _ in itertools.groupby(map(model_in, moments))] == [job.before, NEW]
    assert job.files() == local_output(sources, change, tmp_path)


def failing(first, fault):
    """Counts requests, and from the one numbered `first` brings about `fault`."""
    count = itertools.count()

    def on_change(has_happened):
        if has_happened == (fault == "answer lost"):
            number = next(count)
            if number == first or (number > first and fault == "store gone"):
                on_change.has_failed = True
                raise PermissionError("refused")

    on_change.has_failed = False
    return on_change


@pytest.mark.parametrize(("change", "fault"), FAULTS if ASKED else TELLING_FAULTS)
def test_after_any_failure_a_whole_model_is_there_and_the_same_command_succeeds(
    change, fault, store, sources, tmp_path
):
    wanted, failures = local_output(sources, change, tmp_path), 0
    for first in itertools.count():
        job, on_change = Job(store, sources, change), failing(first, fault)
        result = job.run(on_change)
        if not on_change.has_failed:
            break
        if result.code == 0:
            assert model_in(job.files()) == NEW, first
            continue
        failures += 1
        assert "refused" in result.expect(2).err
        assert model_in(job.files()) in (job.before, NEW), first
        if job.before is None and fault != "store gone":
            assert {name for name in job.files() if not name.endswith(".ckpt-partial")} == set(), first
        job.run().expect(0)
        assert job.files() == wanted, first
    assert first > 2
    assert failures or fault != "store gone"


def test_a_checkpoints_copy_that_failed_can_be_made_again(store, tmp_path):
    source = corpus.source("z2-fp32-w1")
    ckpt("restore", source, "--to", tmp_path / "copy").expect(0)
    wanted = {name: content for name, content in corpus.snapshot(tmp_path / "copy").items() if content}
    for first in itertools.count():
        prefix, store.on_change = uuid.uuid4().hex, failing(first, "store gone")
        command = ["restore", source, "--to", f"{store.root}/{prefix}", "--json"]
        code, store.on_change = ckpt(*command).code, lambda has_happened: None
        if code == 0:
            break
        assert "latest" not in store.contents(prefix), first
        ckpt(*command).expect(0)
        assert store.contents(prefix) == wanted, first
    assert first > 2
    assert ckpt(*command).kinds("error") == ["exists"]


@pytest.mark.parametrize("names", [["global_step3/mp_rank_00_model_states.pt"], ["latest.1.ckpt-partial", "a/b.pt"]])
def test_a_checkpoints_copy_does_not_join_other_files(names, store):
    prefix = uuid.uuid4().hex
    for name in names:
        store.put(f"{prefix}/{name}", b"theirs")
    result = ckpt("restore", corpus.source("z2-fp32-w1"), "--to", f"{store.root}/{prefix}", "--json")
    assert result.kinds("error") == ["exists"]
    assert store.contents(prefix) == dict.fromkeys(names, b"theirs")


@pytest.mark.parametrize("change", ["first shards", "shards over shards", "file over file"])
@pytest.mark.parametrize("cause", ["strict", "crc-mismatch"])
def test_a_failed_check_changes_nothing(cause, change, store, sources, tmp_path):
    job = Job(store, sources, change)
    before, job.command[1] = job.files(), tmp_path / "source"
    if cause == "strict":
        save_file({name: np.full(400, np.nan, np.float32) for name in "ab"}, job.command[1])
    else:
        synthetic.stage_3(job.command[1], 2, [400, 400], moments=False)
        corpus.flip_master_bit(corpus.only(tmp_path, "*rank_1*optim*"))
    job.command += ["--strict", "--json"]
    seen = set()
    assert job.run(lambda _: seen.update(job.files().items())).kinds("error") == [cause]
    assert job.files() == before
    assert {name for name, _ in seen - before.items() if ".bridge" not in name and ".ckpt-partial" not in name} == set()


def test_files_of_several_parts_are_replaced_and_read_back(store, tmp_path):
    url = f"{store.root}/{uuid.uuid4().hex}"
    for seed in (1, 2):
        values = np.random.default_rng(seed).random((2, 5_000_001), np.float32)
        save_file({"a": values[0], "b": values[1]}, tmp_path / "in.safetensors")
        ckpt("convert-zero", tmp_path / "in.safetensors", url, "--max-shard-size", "21MB", "--force").expect(0)
    ckpt("convert-zero", url, tmp_path / "back.safetensors").expect(0)
    back = load((tmp_path / "back.safetensors").read_bytes())
    assert np.array_equal([back["a"], back["b"]], values)


def test_shards_that_we_did_not_leave_need_force(store, sources):
    job = Job(store, sources, "shards over shards")
    filesystem, path = fsspec.core.url_to_fs(job.command[2])
    filesystem.rm_file(f"{path}/{INDEX}")
    job.command[-1], before = "--json", job.files()
    assert job.run().kinds("error") == ["exists"]
    assert job.files() == before


def test_shards_without_their_index_are_replaced_by_force(store, sources, tmp_path):
    job = Job(store, sources, "shards over shards")
    filesystem, path = fsspec.core.url_to_fs(job.command[2])
    filesystem.rm_file(f"{path}/{INDEX}")
    job.run().expect(0)
    assert job.files() == local_output(sources, "shards over shards", tmp_path)


def test_a_file_does_not_replace_a_folder(store, sources):
    url = f"{store.root}/{uuid.uuid4().hex}.safetensors"
    ckpt("convert-zero", sources[OLD], f"{url}/inside").expect(0)
    assert "is a folder, and the output is a file" in ckpt("convert-zero", sources[NEW], url, "--force", "--json").out


def test_a_busy_store_is_not_called_empty(store, sources, monkeypatch):
    job = Job(store, sources, "shards over shards")
    monkeypatch.setattr(store, "is_busy", True)
    assert ckpt("inspect", job.command[2], "--json").expect(2).kinds("error") == ["io"]
    assert ckpt(*job.command[:-1], "--json").expect(2).kinds("error") == ["io"]


def test_a_source_that_is_replaced_meanwhile_is_noticed(store, sources):
    job = Job(store, sources, "file over file")
    folder = location_of(job.command[2]).parent
    folder.listing()
    file = (folder / "model.safetensors").open()
    file.ensure_unchanged()
    folder.listing()
    store.put(f"{job.prefix}/model.safetensors", b"other")
    with pytest.raises(CkptError, match="changed while it was being read"):
        file.ensure_unchanged()


def test_another_jobs_output_that_appears_meanwhile_is_left_alone(sources):
    store = stores.small_store("close")
    job = Job(store, sources, "first shards")
    job.command += ["--force", "--json"]
    theirs = (sources[OLD] / "model.safetensors").read_bytes()
    result = job.run(lambda _: len(job.files()) > 1 and store.put(f"{job.prefix}/model.safetensors", theirs))
    assert result.kinds("error") == ["target-busy"]
    assert job.files() == {"model.safetensors": theirs}


def test_a_copy_that_the_store_finishes_later_is_waited_for(sources, monkeypatch):
    """As Azure's may: the new blob is empty until then."""
    store = stores.small_store("close")
    objects = store.filesystem.objects

    def start_copy(_, source, target):
        objects[target] = b""
        threading.Timer(0.03, lambda: objects.update({target: objects[source]})).start()

    monkeypatch.setattr(upload, "_LOOKS_APART_S", 0.01)
    monkeypatch.setattr(store.filesystem, "cp_file", start_copy)
    job = Job(store, sources, "first shards")
    job.run().expect(0)
    assert model_in(job.files()) == NEW


def test_an_upload_that_the_store_cuts_short_is_not_published(sources, monkeypatch):
    store = stores.small_store("commit")
    job = Job(store, sources, "shards over shards")
    before = job.files()
    monkeypatch.setattr(stores._Upload, "commit", lambda self: self.fs.objects.update({self.path: self.sent[:-1]}))
    assert "bytes were sent" in " ".join(job.run().expect(2).err.split())
    assert job.files() == before
