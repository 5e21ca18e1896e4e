"""Layouts that today's DeepSpeed cannot write on a CPU, made from real checkpoints by the facts of their format."""

import pytest
import torch
from safetensors.torch import load_file

from support import corpus
from support.cli import ckpt


def converted(run, *flags):
    result = ckpt("convert-zero", run, run.parent / "out.safetensors", "--json", *flags).expect(0)
    return load_file(run.parent / "out.safetensors"), result.kinds("warnings")


def edit_all(run, pattern, change):
    paths = sorted(run.rglob(pattern))
    assert paths
    for path in paths:
        corpus.edit(path, change)


def set_config(run, **zero):
    edit_all(run, "*mp_rank_00_model_states.pt", lambda saved: saved["ds_config"]["zero_optimization"].update(zero))


def swapped_out(tmp_path):
    """As `make_deepspeed_cases.py z3-bf16-w2-nvme-swapped` saves it, which is too large to store."""
    run = corpus.copy_of("z3-bf16-w2-nvme", tmp_path)
    for rank, path in enumerate(sorted(run.rglob("*optim_states.pt"))):
        folder = path.parent / "offloaded_tensors" / f"rank{rank:02d}"
        folder.mkdir(parents=True)

        def swap(saved, folder=folder):
            inner = saved["optimizer_state_dict"]
            state = inner["optimizer_state_dict"]["state"][0]
            for holder, key, name in [
                (inner["fp32_flat_groups"], 0, "0_15"),
                *((state, k, f"{k}-0_15") for k in ("exp_avg", "exp_avg_sq")),
            ]:
                (folder / f"{name}.tensor.swp").write_bytes(corpus.raw_bytes(holder[key]).ljust(2048, b"\xff"))
                holder[key] = torch.empty(0)
                holder[key].ds_id = name

        corpus.edit(path, swap)
    return run


def test_nvme_swap_files(tmp_path):
    run = swapped_out(tmp_path)
    found, warnings = converted(run)
    corpus.assert_same_bits(found, corpus.expected("z3-bf16-w2-nvme"))
    assert warnings == []
    assert len(ckpt("inspect", run, "--verify", "--json").expect(0).json["verify"]["not_checkable"]) == 6
    corpus.only(run, "rank00/exp_avg-*").unlink()
    assert ckpt("inspect", run, "--json").expect(1).kinds("problems") == ["missing-swap-file"]
    corpus.only(run, "rank01/0_15*").write_bytes(bytes(1000))
    assert ckpt("convert-zero", run, tmp_path / "short.pt", "--json").expect(2).kinds("error") == ["truncated"]


@pytest.mark.parametrize("case", ["z2-bf16-w3", "z3-bf16-w3"])
def test_zenflow_is_refused(case, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    set_config(run, zenflow={})
    assert "ZenFlow" in ckpt("convert-zero", run, tmp_path / "out.pt").expect(2).err


def test_transposed_views_are_refused_even_if_the_config_is_silent(tmp_path):
    run = corpus.copy_of("z2-bf16-w3", tmp_path)

    def transpose(saved):
        weight = saved["module"]["embed.weight"]
        saved["module"]["embed.weight"] = weight.view(weight.shape[::-1]).t()

    edit_all(run, "mp_rank*", transpose)
    assert "ZenFlow" in ckpt("convert-zero", run, tmp_path / "out.pt").expect(2).err


@pytest.mark.parametrize(
    ("case", "pattern", "change", "kind"),
    [
        ("z2-bf16-w3", "mp_rank*", lambda saved: saved["ds_config"].update(nebula={"enabled": True}), "nebula"),
        (
            "z1-bf16-w2",
            "*optim_states.pt",
            lambda saved: saved["optimizer_state_dict"].update(local_sub_partitions_of_fp32_groups=[]),
            "legacy-stage-1",
        ),
        (
            "z3-bf16-w3-frozen",
            "*model_states.pt",
            lambda saved: saved["frozen_param_fragments"].update({"norm.bias": torch.zeros(3, dtype=torch.int8)}),
            "missing-weights",
        ),
        (
            "z2-bf16-w3-aligned",
            "*optim_states.pt",
            lambda saved: saved["optimizer_state_dict"]["param_alignment_paddings"][0].reverse(),
            "layout-mismatch",
        ),
        (
            "universal-z2-bf16-w3",
            "mp_rank*",
            lambda saved: saved["ds_config"]["zero_optimization"].update(round_robin_gradients=True),
            "universal-round-robin",
        ),
    ],
)
def test_refused_by_name(case, pattern, change, kind, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    edit_all(run, pattern, change)
    assert ckpt("convert-zero", run, tmp_path / "out.pt", "--json").expect(2).kinds("error") == [kind]


def as_old_model_file(saved):
    for key in ("param_shapes", "buffer_names", "shared_params", "frozen_param_shapes", "frozen_param_fragments"):
        del saved[key]


@pytest.mark.parametrize("has_mappings", [True, False])
@pytest.mark.parametrize("case", ["moe-z2-bf16-w4-ep2", "z2-bf16-w3-round-robin", "z1-bf16-w3-groups"])
def test_names_are_recovered_where_old_releases_saved_no_shapes(case, has_mappings, tmp_path):
    run = corpus.copy_of(case, tmp_path)
    edit_all(run, "mp_rank*", as_old_model_file)
    if not has_mappings:
        edit_all(run, "*optim_states.pt", lambda saved: saved["optimizer_state_dict"].pop("param_slice_mappings"))
    found, warnings = converted(run)
    corpus.assert_same_bits(found, corpus.expected(case))
    assert warnings == []


def test_fused_masters_of_a_cloned_module(tmp_path):
    """Pipeline and MoE files hold copies, so only values show where each parameter lies."""
    run = corpus.copy_of("z0-bf16-w1-fused", tmp_path)
    edit_all(run, "mp_rank*", lambda saved: saved.update(module={k: v.clone() for k, v in saved["module"].items()}))
    corpus.assert_same_bits(converted(run)[0], corpus.expected("z0-bf16-w1-fused"))


def stage_0_with_equal_norms(tmp_path, groups):
    """Norm weights that differ from 1 by less than bf16 can show."""
    masters = {f"norm{index}.weight": torch.full((4,), 1 + 1e-4 * index) for index in range(3)}
    masters["linear.weight"] = torch.randn(2, 2)
    (tmp_path / "run" / "tag").mkdir(parents=True)
    saved = {"module": {name: each.bfloat16() for name, each in masters.items()}, "dp_world_size": 1}
    saved["optimizer"] = {"fp32_groups": [[list(masters.values())[index] for index in group] for group in groups]}
    torch.save(saved, tmp_path / "run" / "tag" / "mp_rank_00_model_states.pt")
    return tmp_path / "run", masters


def test_equal_copies_are_told_apart_by_order_with_a_note(tmp_path):
    run, masters = stage_0_with_equal_norms(tmp_path, [[3], [0, 1, 2]])
    found, warnings = converted(run)
    corpus.assert_same_bits(found, masters)
    assert (warnings, ckpt("inspect", run, "--json").says("order")) == ([], True)


@pytest.mark.parametrize("groups", [[[0, 2], [1, 3]], [[3], [0, 2]]])
def test_masters_that_order_cannot_name_are_refused(groups, tmp_path):
    run, _ = stage_0_with_equal_norms(tmp_path, groups)
    assert ckpt("convert-zero", run, tmp_path / "out.pt", "--json").expect(2).kinds("error") == ["unnamed-masters"]


@pytest.mark.parametrize("case", ["z2-bf16-w3-tied", "z3-bf16-w2-tied"])
def test_wrappers_that_only_the_optimizer_sees(case, tmp_path):
    def wrap(saved):
        rename = lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")  # noqa: E731
        saved["param_shapes"] = [
            {rename(name): shape for name, shape in group.items()} for group in saved["param_shapes"]
        ]

    run = corpus.copy_of(case, tmp_path)
    edit_all(run, "*model_states.pt", wrap)
    corpus.assert_same_bits(converted(run)[0], corpus.expected(case))


def test_nested_module_with_other_keys_as_megatron_saves_it(tmp_path):
    run = corpus.copy_of("z2-bf16-w3", tmp_path)
    edit_all(run, "mp_rank*", lambda saved: saved.update(module={"language_model": saved["module"]}))
    wanted = {f"language_model.{name}": each for name, each in corpus.expected("z2-bf16-w3").items()}
    corpus.assert_same_bits(converted(run)[0], wanted)


def test_old_file_names(tmp_path):
    run = corpus.copy_of("z2-fp32-w2", tmp_path)
    for path in list(run.rglob("*.pt")):
        path.rename(path.with_name(path.name.replace("_optim", "optim")))
    corpus.assert_same_bits(converted(run)[0], corpus.expected("z2-fp32-w2"))
