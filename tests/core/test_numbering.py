"""The one reading of the numbers in a save's name."""

import pytest

from ckpt_cli.core.numbering import epoch_in_name, number_after, step_in_name, without_numbers


@pytest.mark.parametrize(
    ("name", "step", "epoch", "series"),
    [
        ("checkpoint-10", 10, None, "checkpoint-*"),
        ("iter_0000005", 5, None, "iter_*"),
        ("global_step7_universal", 7, None, "global_step*_universal"),
        ("epoch=2-step=30-val_loss=0.25.ckpt", 30, 2, "epoch=*-step=*-val_loss=*.ckpt"),
        ("Epoch_3.pt", None, 3, "Epoch_*.pt"),
        ("subepoch3-lr1e-4.pt", None, None, "subepoch*-lr*.pt"),
        ("model_top1.pt", None, None, "model_top*.pt"),
        ("last", None, None, "last"),
        ("", None, None, ""),
    ],
)
def test_what_a_name_says(name, step, epoch, series):
    assert (step_in_name(name), epoch_in_name(name), without_numbers(name)) == (step, epoch, series)


@pytest.mark.parametrize("name", ["step-", "step-1.5", "step-1.old", "a-step-1", "step_1", f"step-{'9' * 19}"])
def test_only_a_label_and_a_whole_number_make_a_numbered_name(name):
    assert (number_after(name, "step-"), number_after("step-007", "iter_", "step-")) == (None, 7)
