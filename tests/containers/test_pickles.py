"""The inert unpickler, and writing its nodes back."""

import argparse
import collections
import datetime
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.unpickle import unpickle_whole
from support import user_classes as user
from support.cli import ckpt

scalars = (
    st.none() | st.booleans() | st.integers(-(2**200), 2**200) | st.floats(allow_nan=False) | st.text() | st.binary()
)
keys = st.text() | st.integers(-(2**63), 2**63) | st.tuples(st.integers(0, 9), st.text())
values = st.recursive(
    scalars | st.sets(keys) | st.frozensets(keys),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
)


def round_trip(value, protocol):
    return pickle.loads(repickle(unpickle_whole(pickle.dumps(value, protocol), "test"))[0])


@given(values, st.integers(1, 5))
def test_plain_data_survives(value, protocol):
    assert round_trip(value, protocol) == value


OBJECTS = [
    user.Settings("demo", user.Phase.WARMUP),
    user.Settings.Nested(3),
    user.Slotted(4),
    user.Point(1, 2.5),
    user.History([1, 2]),
    user.Table(a=1),
    user.KeywordOnly(size=5),
    argparse.Namespace(lr=0.1),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.Counter("abca"),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    pathlib.PurePosixPath("/data/train"),
    bytearray(b"\xff\x00"),
    np.float32(2.5),
    torch.Size([2, 3]),
    torch.bfloat16,
    1 + 2j,
    "lone \ud800 surrogate",
]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("value", OBJECTS, ids=lambda value: type(value).__name__)
def test_objects_survive(value, protocol):
    again = round_trip(value, protocol)
    assert type(again) is type(value)
    assert again == value


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrays_cycles_and_sharing_survive(protocol):
    shared, parent = [1], argparse.Namespace()
    parent.children = ([parent], shared)
    again = round_trip({"parent": parent, "shared": shared, "array": np.arange(6).reshape(2, 3)}, protocol)
    assert again["parent"].children[0][0] is again["parent"]
    assert again["parent"].children[1] is again["shared"]
    assert again["array"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_objects_are_shown_as_what_they_mean():
    loop = []
    loop.append(loop)
    value = [*OBJECTS[:6], pathlib.PurePosixPath("/data/train"), np.float32(2.5), {"b", "a"}, torch.bfloat16, loop]
    assert plain(unpickle_whole(pickle.dumps(value, 2), "test")) == [
        *(
            {"name": "demo", "phase": "warmup"},
            {"depth": 3},
            {"size": 4},
            "support.user_classes.Point(1, 2.5)",
            [1, 2],
            {"a": 1},
        ),
        *("/data/train", 2.5, ["a", "b"], "torch.bfloat16", ["<cycle>"]),
    ]


def test_nothing_that_a_file_names_is_imported_or_called(tmp_path):
    marker = tmp_path / "marker"

    class Call:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"state_dict": {"weight": torch.ones(2)}, "call": Call()}, tmp_path / "in.pt")
    ckpt("inspect", tmp_path / "in.pt", "--verify").expect(0)
    ckpt("convert-zero", tmp_path / "in.pt", tmp_path / "out.ckpt").expect(0)
    assert not marker.exists()
    assert str(unpickle_whole(b"\x80\x02ctabnanny\ncheck\n.", "test")) == "tabnanny.check"
    assert "tabnanny" not in sys.modules
