"""Reading a pickle in phrases changes nothing but the time."""

import pickle
import pickletools
import zipfile

import pytest
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from ckpt_cli.core import limits
from ckpt_cli.core.containers.unpickle import _Machine, unpickle_whole
from ckpt_cli.core.layouts.dcp.records import record_phrases
from support import corpus
from support.phrasing import SAMPLES, PhraseBench, outcome, storage_of


def counting(phrases, counts):
    def counted(phrase):
        def run(*args):
            taken = phrase(*args)
            counts.append(taken[1] if taken else 0)
            return taken

        return run

    return lambda *args: {maker: counted(phrase) for maker, phrase in phrases(*args).items()}


def chunks(count):
    return [ChunkStorageMetadata(torch.Size([index]), torch.Size([1])) for index in range(count)]


@pytest.mark.parametrize("sample", SAMPLES)
def test_phrases_take_their_share_and_give_the_same(sample):
    make, phrases = SAMPLES[sample]
    data, counts = make(), []
    read = outcome(data, counting(phrases, counts))
    assert not isinstance(read, str)
    assert read == outcome(data, None)
    assert sum(counts) > len(list(pickletools.genops(data))) / 3


def stored_pickles(sample):
    if sample == "dcp":
        return {path.read_bytes() for path in corpus.CORPUS.rglob(".metadata")}
    found = set()
    for path in filter(zipfile.is_zipfile, corpus.CORPUS.rglob("*model*.pt")):
        with zipfile.ZipFile(path) as archive:
            found |= {archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")}
    return found


@pytest.mark.parametrize("sample", ["torch", "dcp"])
def test_what_real_trainers_saved_is_read_alike_and_once(sample, monkeypatch):
    phrased, runs, run = 0, [], _Machine.run
    monkeypatch.setattr(_Machine, "run", lambda *args: runs.append(1) or run(*args))
    for data in stored_pickles(sample):
        counts = []
        runs.clear()
        read = outcome(data, counting(SAMPLES[sample][1], counts))
        assert not isinstance(read, str)
        assert len(runs) == 1
        assert read == outcome(data, None)
        phrased += any(counts)
    assert phrased > 30


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_instruction_counts_against_the_limit(sample, monkeypatch):
    make, phrases = SAMPLES[sample]
    data = make()
    count = len(list(pickletools.genops(data)))
    monkeypatch.setattr(limits, "PICKLE_OPERATIONS", count)
    unpickle_whole(data, "test", storage_of, phrases=phrases)
    monkeypatch.setattr(limits, "PICKLE_OPERATIONS", count - 1)
    assert outcome(data, phrases) == "limit"


@pytest.mark.parametrize("sample", SAMPLES)
def test_damage_is_read_alike(sample):
    PhraseBench(sample, inputs=60).attempt(0)


def test_what_a_phrase_passed_over_can_still_be_fetched():
    listed = chunks(4)
    read = unpickle_whole(pickle.dumps([*listed, vars(listed[2])], 4), "test", phrases=record_phrases)
    assert read[4] is read[2].state
    assert read[4] == {"offsets": (2,), "sizes": (1,)}


def test_a_chunk_that_is_changed_later_is_read_as_changed():
    data = pickle.dumps(chunks(3), 4)
    ops = list(pickletools.genops(data))
    last = max(at for at, (op, *_) in enumerate(ops) if op.name == "NEWOBJ")
    index = sum(op.name == "MEMOIZE" for op, *_ in ops[:last])
    changed = data[:-1] + pickle.BINGET + bytes([index]) + pickle.EMPTY_DICT + pickle.BUILD + pickle.POP + pickle.STOP
    assert unpickle_whole(changed, "test", phrases=record_phrases)[2].state == {}


def test_a_memo_that_is_overwritten_is_not_remembered():
    data = pickle.dumps([*chunks(1), *chunks(1), "here", *chunks(1)], 4)
    ops = list(pickletools.genops(data))
    index = sum(op.name == "MEMOIZE" for op, *_ in ops[: [argument for _, argument, _ in ops].index("offsets")])
    data = data.replace(b"\x8c\x04here\x94", b"\x8c\x04here\x94q" + bytes([index]))
    assert list(unpickle_whole(data, "test", phrases=record_phrases)[3].state) == ["here", "sizes"]


def test_marks_inside_a_phrase_count_as_nesting():
    data = pickle.dumps(chunks(2), 4)
    start = data.rindex(b")\x81") - 2
    for depth in range(limits.NESTING - 6, limits.NESTING + 1):
        deep = data[:start] + b"(" * depth + data[start:-2] + b"1" * depth + data[-2:]
        assert outcome(deep, record_phrases) == outcome(deep, None)
    assert outcome(deep, record_phrases) == "limit"
