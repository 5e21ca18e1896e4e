"""State dicts whose keys are not the names that DeepSpeed records. test_random_models.py trains such models."""

import pytest
from safetensors.torch import load_file

from ckpt_cli.core.layouts.deepspeed.read.renames import find_keys
from support import corpus, resizing
from support.cli import ckpt


@pytest.mark.parametrize(
    ("names", "keys", "wanted"),
    [
        ("lm.a.w lm.b.w v.w", "a.w b.w v.w", "a.w b.w v.w"),
        ("a.w b.w", "net.a.w net.b.w", "net.a.w net.b.w"),
        ("old.a.w old.b.w v.w", "new.a.w new.b.w v.w", "new.a.w new.b.w v.w"),
        ("lm.l.0.in.w lm.l.1.in.w lm.n.w", "l.0.w l.1.w n.w", "l.0.w l.1.w n.w"),
        ("model.n.w model.model.n.w", "n.w model.n.w", "n.w model.n.w"),
        ("lm.a.w lm.hidden.w", "a.w", "a.w -"),
        ("lm.a.w", "a.w frozen.w", "a.w"),
        ("net.a.w ema.a.w", "net.a.w", "net.a.w -"),
        ("a._checkpoint_wrapped_module.w", "a.w", "a.w"),
        # Nothing settles these.
        ("student.a.w teacher.a.w", "a.w", "- -"),
        ("actor.a.w critic.a.w", "policy.a.w value.a.w", "- -"),
        ("hidden.w", "frozen.w", "-"),
        ("adapter.0.w", "encoder.0.w encoder.1.w", "-"),
        ("l.0.a.w l.1.a.w", "l.1.a.w l.2.a.w", "- l.1.a.w"),
        ("x.y.a.w", "x.a.w a.w", "-"),
        ("a.p.w a.q.w", "a.p.w b.p.w b.q.w", "a.p.w -"),
    ],
)
def test_keys_are_found_only_where_the_names_leave_one_choice(names, keys, wanted):
    found = find_keys(names.split(), keys.split(), lambda _: True)
    assert " ".join(found.get(name, "-") for name in names.split()) == wanted


def wrapped(case, folder, rename):
    """As if the case's model had been trained inside a wrapper that its state dict does not show."""

    def wrap(saved):
        saved["param_shapes"] = [{rename(k): v for k, v in group.items()} for group in saved["param_shapes"]]
        saved["buffer_names"] = list(map(rename, saved["buffer_names"]))
        saved["shared_params"] = {rename(k): rename(v) for k, v in saved["shared_params"].items()}
        for key in ("frozen_param_shapes", "frozen_param_fragments"):
            saved[key] = saved[key] and {rename(k): v for k, v in saved[key].items()}

    run = corpus.copy_of(case, folder)
    for path in run.rglob("*model_states.pt"):
        corpus.edit(path, wrap)
    resizing.edit_shards(run, lambda _, optimizer: optimizer.pop("param_slice_mappings", None))
    return run


def roles(run):
    return [(each["name"], each["role"], each["tied_to"]) for each in ckpt("inspect", run, "--json").json["tensors"]]


@pytest.mark.parametrize("case", ["z3-bf16-w4-frozen-tied", "z3-bf16-w3-buffers", "z2-bf16-w3-frozen"])
def test_a_hidden_prefix_changes_nothing_even_after_resizing(case, tmp_path):
    run = wrapped(case, tmp_path, lambda name: f"pretrained_model.{name}")
    assert roles(run) == roles(corpus.source(case))
    for stage in (2, 3):
        assert not resizing.resize(run, tmp_path / f"stage{stage}", 2, stage).warnings
    for source in (run, tmp_path / "stage2", tmp_path / "stage3"):
        ckpt("convert-zero", source, tmp_path / "out.safetensors", "--strict", "--force").expect(0)
        corpus.assert_same_bits(load_file(tmp_path / "out.safetensors"), corpus.expected(case))


def test_resizing_knows_the_dtypes_behind_a_hidden_prefix(tmp_path):
    run = wrapped("z3-bf16-w2-keep-fp32", tmp_path, lambda name: f"pretrained_model.{name}")
    resizing.resize(run, tmp_path / "resized", 3)
    assert resizing.table(tmp_path / "resized") == resizing.table(corpus.source("z3-bf16-w2-keep-fp32"))
