"""Sizes as people type them."""

import pytest

from ckpt_cli import CkptError
from ckpt_cli.core.formatting import parse_size

SIZES = {"5GB": 5 * 10**9, " 5 gb ": 5 * 10**9, "5G": 5 * 10**9, "1.5KB": 1500, "1024": 1024, "1024b": 1024}
SIZES |= {"4.35MB": 4_350_000, "5000000000.0": 5 * 10**9, "5e9": 5 * 10**9}
BINARY = {"2GiB": 2 << 30, "2Gi": 2 << 30, "500 mib": 500 << 20}


def test_each_spelling_has_its_value():
    assert {text: parse_size(text) for text in SIZES | BINARY} == SIZES | BINARY


@pytest.mark.parametrize("text", ["", "0", "-1GB", "0.1", "GB", "5Gx", "1,5GB", "5 potatoes", "nan", "inf", "1e999"])
def test_anything_else_is_refused(text):
    with pytest.raises(CkptError, match="is not a size"):
        parse_size(text)
