"""Every corpus case, taken to another world size and back."""

from pathlib import Path

import pytest
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.opening import open_checkpoint
from support import corpus
from support.resizing import contents, resize, table, tag_of

REFUSED = corpus.cases("dcp-*", "universal-*", "*-mics")
SUPPORTED = [case for case in corpus.cases() if case not in REFUSED]
# Their padding is not what today's DeepSpeed writes: of another length, or uninitialised memory.
OTHER_PADDING = corpus.cases("old-*-z3*", "old-0.4.5-z[12]*", "old-0.6.7-z2", "lightning-1.6-z2")
# What keeps these on their side of stage 3 is tested in test_refusals.py.
FIXED = corpus.cases(
    *("*z0-*", "*bf16opt", "pipe-*", "moe-*", "autoep-*", "old-0.[4-7].*", "old-0.8.3-z2", "lightning-1.6-*"),
    *("*-left-out", "*-elastic", "*-keep-fp32"),
)


def stock_script(save_folder, tag):
    """What zero_to_fp32.py reads, if anything. It takes any two empty parameters for one, so those are left out."""
    try:
        tensors = get_fp32_state_dict_from_zero_checkpoint(str(save_folder), tag)
    except Exception:
        return {}
    return {name: tensor for name, tensor in tensors.items() if tensor.numel()}


@pytest.mark.parametrize("case", SUPPORTED)
def test_there_and_back(case, tmp_path):
    source = open_checkpoint(corpus.source(case), ReadOptions(merge_tensor_parallel=False))
    size, stage = source.run.world_size, source.run.zero_stage
    there, back, crossed = tmp_path / "there", tmp_path / "back", tmp_path / "crossed"
    shuffles = False if case == "old-0.4.5-z1-round-robin" else None  # that release ignores the setting at stage 1
    resize(corpus.source(case), there, size + source.run.expert_parallel, round_robin=shuffles)
    resize(there, back, size)
    if case not in FIXED:
        resize(there, crossed, 2, 1 if stage == 3 else 3, accept=["taken-as-frozen"] * (case == "z1-bf16-w2-frozen"))

    truth, stock = table(corpus.source(case)), stock_script(source.save_folder, source.tag)
    for out in tmp_path.iterdir():
        assert table(out) == truth
        assert stock or corpus.facts(case).get("stock") != "exact"
        if stock and out != back:
            found = stock_script(out, source.tag)
            corpus.assert_same_bits({name: found[name] for name in stock}, stock)
    if case not in OTHER_PADDING:
        before, after = contents(Path(source.location.path)), contents(tag_of(back))
        differing = [key for key in before if before[key] != after[key]]
        # Only an elastic save gains a key: the step that its loader asks for.
        assert [key for key in differing if source.run.groups or not key.endswith("/optimizer_state_dict")] == []


@pytest.mark.parametrize("case", REFUSED)
def test_the_rest_are_refused(case, tmp_path):
    with pytest.raises(UnsupportedError, match="any world size" if "dcp" in case else "ckpt convert-zero"):
        resize(corpus.source(case), tmp_path / "out", 2)
    assert not list(tmp_path.iterdir())
