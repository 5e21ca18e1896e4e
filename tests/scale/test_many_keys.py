"""The work grows with the number of keys, not with its square. Calls are counted, since times vary."""

import cProfile
import pstats

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.cli import ckpt

COMMANDS = {
    "load-mismatch": (lambda a, b, out: ["load-mismatch", a, b], 1),
    "--fill": (lambda a, b, out: ["load-mismatch", a, b, "--fill", "--output", out], 1),
    "diff-state": (lambda a, b, out: ["diff-state", a, b], 1),
    "--base": (lambda a, b, out: ["convert-zero", a, out, "--base", b], 2),
}


def saved(folder, template, keys, *others):
    folder.mkdir(parents=True)
    # With no key in common, --base would refuse before it looks at the others.
    names = ["model.norm.weight", *others, *map(template.format, range(keys))]
    save_file({name: np.ones(2, np.float32) for name in names}, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("template", ["model.blocks.{}.up.weight", "head_{}.weight"])
@pytest.mark.parametrize("command", COMMANDS)
def test_four_times_the_unmatched_keys_take_at_most_five_times_the_calls(command, template, tmp_path):
    arguments, code = COMMANDS[command]

    def calls(keys):
        folder = tmp_path / str(keys)
        checkpoint = saved(folder / "checkpoint", template, keys)
        # A head of the same shape, so that the checkpoint's heads do not pass as another task's.
        model = saved(folder / "model", "model.layers.{}.up.weight", keys, "score.weight")
        (model / "config.json").write_text("{}")
        with cProfile.Profile() as profile:
            ckpt(*arguments(checkpoint, model, folder / "out"), "--json").expect(code)
        return pstats.Stats(profile).total_calls

    calls(10)  # imports would otherwise count
    assert calls(2000) < 5 * calls(500)
