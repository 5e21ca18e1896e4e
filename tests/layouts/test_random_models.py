"""Exit 0 means the trained values, for random models. CKPT_RANDOM_MODELS and CKPT_RANDOM_RANKS widen the search."""

import os

import pytest
import torch
from safetensors.torch import load_file

from support import corpus, random_models
from support.cli import ckpt
from support.ranks import run_ranks

SEEDS = range(int(os.environ.get("CKPT_RANDOM_MODELS", "24")))
WORLD_SIZE = int(os.environ.get("CKPT_RANDOM_RANKS", "1"))
# Healthy saves are never called damaged. They lack weights, or do not settle a name.
KINDS_OF_DOUBT = {"assumed-tie", "base-differs", "base-unused", "hollow", "missing-weights", "trained-unused"}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    run_ranks(random_models.train_all, SEEDS, world_size=WORLD_SIZE, folder=folder)
    return folder


def converts(folder, facts, source, with_base):
    """Whether it converts. If it does, every tensor is right, and none is lost in silence."""
    out = folder / f"{source}-{with_base}.safetensors"
    flags = ["--base", folder / "base.safetensors"] if with_base else []
    result = ckpt("convert-zero", folder / source, out, "--json", "--no-fsync", *flags)
    if result.code:
        assert set(result.expect(2).kinds("error")) <= KINDS_OF_DOUBT, result.out
        assert not out.exists()
        return False
    found, warnings = load_file(out), result.kinds("warnings")
    is_plain = source.endswith(".pt")
    truth = facts["plain" if is_plain else "truth"]
    if found.keys() - truth.keys():
        assert "not-in-module" in warnings
    corpus.assert_same_bits(found, {name: (facts["hidden"] | truth)[name] for name in found})
    if lost := truth.keys() - found.keys():
        assert source.startswith("without-frozen")
        assert not with_base
        assert lost <= facts["frozen"]
        # Plain files, and stages 0 and 1, are the same as those of a model that never had these keys.
        assert result.says("frozen") or is_plain or facts["stage"] < 2
    return True


def may_refuse(facts, source, with_base):
    """Below stage 3, every value that is saved lies under its key. Stage 3 leaves placeholders there."""
    if facts["stage"] < 3:
        return source.endswith(".pt") and with_base and facts["has_new_head"]
    lacks_weights = source.endswith(".pt") or (source == "without-frozen" and facts["frozen"] and not with_base)
    # DeepSpeed lists no tie of a reused layer. Without its frozen keys, the two places no longer look alike.
    hides_tie = source == "without-frozen" and facts["frozen"] and facts["has_reused_layer"]
    return lacks_weights or hides_tie or facts["has_unclear_names"]


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("source", ["whole", "without-frozen", "without-frozen.pt"])
def test_exit_0_means_the_trained_values(source, with_base, saves):
    exact, wrong = 0, {}
    for seed in SEEDS:
        folder = saves / str(seed)
        facts = torch.load(folder / "facts.pt")
        try:
            is_converted = converts(folder, facts, source, with_base)
            assert is_converted or may_refuse(facts, source, with_base), "refused"
            exact += is_converted
        except AssertionError as error:
            wrong[seed] = str(error)[:300]
    assert not wrong
    assert exact >= 0.6 * len(SEEDS)
