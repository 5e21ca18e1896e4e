"""Combinations that the corpus does not store, trained afresh by real DeepSpeed."""

import re
import sys
from functools import partial

import make_deepspeed_cases as made
from deepspeed_case_models import pipeline_lm
from make_deepspeed_cases import FROZEN, MICRO_STEPS, Case, Experts, Pipeline, decay_groups, lm

ALL_EXTRAS = lm("bn", "tables", "tiny", "reused", "tensor_state", "dict_state", tied=True)
TIED_MOE = lm("bn", experts=(4, 0), ep_size=2, tied=True)
FROZEN_NORM = ("layers.1.mlp.up_proj.*", "norm.bias")
SHUFFLED = {"round_robin_gradients": True, "parameter_alignment": True}


class DataFirstExperts(Experts):
    def global_name(self, name, model):
        match = re.fullmatch(r"(.*)(\.deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(\..*)", name)
        if not match:
            return name
        layer = model.get_submodule(match[1])
        first = made.dist.get_rank() // (made.dist.get_world_size() // layer.ep_size) * layer.num_local_experts
        return f"{match[1]}{match[2]}{first + int(match[3])}{match[4]}"


def case(name, *args, **kwargs):
    return Case(name, "", "", *args, **kwargs)


CASES = {
    each.name: each
    for each in [
        *(
            case(f"z{stage}-bf16-w2-everything", ALL_EXTRAS, groups=decay_groups, frozen=FROZEN_NORM)
            for stage in range(4)
        ),
        case("z0-fp32-w2-groups", lm("tables", "reused", tied=True), groups=made.THREE_GROUPS, frozen=FROZEN_NORM),
        case("z0-bf16-w2-reversed", lm("empty"), groups=made.THREE_GROUPS, left_out=made.LEFT_OUT),
        case(
            "z1-bf16-w3-bf16opt-tiny",
            lm("tiny"),
            groups=made.groups_by_pattern("*.scalar"),
            frozen=FROZEN,
            config=made.FP32_ACCUMULATION,
        ),
        case("z1-bf16-w2-buffers", lm("bn", "tables", tied=True), frozen=FROZEN_NORM),
        case("z2-bf16-w3-shuffled", ALL_EXTRAS, groups=decay_groups, frozen=FROZEN_NORM, zero=SHUFFLED),
        case(
            "z3-fp32-w3-subgroups",
            lm("tiny", tied=True),
            groups=made.THREE_GROUPS,
            frozen=FROZEN,
            zero={"sub_group_size": 1},
        ),
        case("z3-bf16-w2-legacy-frozen", frozen=FROZEN, config=made.PYTHON_WRITER),
        *(
            case(f"moe-z{stage}-bf16-w2-tied", TIED_MOE, Experts(), decay_groups, frozen=("norm.bias",))
            for stage in range(3)
        ),
        case("moe-z0-fp32-w2", TIED_MOE, Experts()),
        case("moe-z2-bf16-w2-ep1", lm(experts=(2,)), Experts()),
        case("moe-z2-bf16-w2-frozen-expert", made.MOE, Experts(), frozen=("*deepspeed_experts.*.up_proj.bias",)),
        case(
            "moe-z1-bf16-w4-data-first",
            made.MOE,
            DataFirstExperts(),
            config={"use_data_before_expert_parallelism": True},
        ),
        case("pipe-z0-bf16-w4-dp2", pipeline_lm, Pipeline(), decay_groups, config=MICRO_STEPS),
        case(
            "pipe-z1-fp32-w3-frozen",
            partial(pipeline_lm, stages=3),
            Pipeline(),
            frozen=("3.norm.*",),
            config=MICRO_STEPS,
        ),
        case("pipe-z1-bf16-w2-one-stage", partial(pipeline_lm, stages=1), Pipeline(), config=MICRO_STEPS),
        case("tp-z0-bf16-w2", layout=made.TP2),
        case("tp-z2-bf16-w2-tied", lm("tables", tied=True), made.TP2, frozen=FROZEN_NORM),
        case("tp-z3-bf16-w2-frozen", layout=made.TP2, frozen=FROZEN_NORM),
    ]
}


def train(name):
    made.train_and_save(CASES[name])


def make_universal(tag):
    from deepspeed.checkpoint import ds_to_universal

    sys.argv = ["", "--input_folder", tag, "--output_folder", f"{tag}_universal"]
    sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1", "--no_strict"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
