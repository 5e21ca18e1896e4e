"""`--set` means the same to transformers, whichever spelling of RoPE a config has."""

from copy import deepcopy

import pytest
from transformers import AutoConfig

from ckpt_cli.core.models.assignments import assigned
from ckpt_cli.core.models.rope import with_both_ropes

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
KEPT = {"rope_theta": 500.0, "partial_rotary_factor": 0.5}
OLD, NEW = KEPT | {"rope_scaling": LINEAR}, {"rope_parameters": KEPT | LINEAR}


def rope_of(model_type, settings):
    return AutoConfig.for_model(model_type, **deepcopy(with_both_ropes(settings))).rope_parameters


@pytest.mark.parametrize("config", [OLD, NEW, OLD | NEW], ids=["old", "new", "both"])
@pytest.mark.parametrize(
    ("assignments", "wanted"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_scaling": {"type": "dynamic", "factor": 3.0}}, {"rope_type": "dynamic", "factor": 3.0}),
        ({"rope_scaling": None}, {"rope_type": "default"}),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_scaling.factor": 8.0}, LINEAR | {"factor": 8.0}),
        ({"rope_parameters.factor": 8.0}, LINEAR | {"factor": 8.0}),
        ({"rope_parameters.rope_theta": 9.0}, LINEAR | {"rope_theta": 9.0}),
        ({"rope_theta": 9.0, "rope_scaling": YARN}, YARN | {"rope_theta": 9.0}),
        ({"rope_scaling": YARN, "rope_theta": 9.0}, YARN | {"rope_theta": 9.0}),
        ({"partial_rotary_factor": 1.0}, LINEAR | {"partial_rotary_factor": 1.0}),
    ],
)
def test_only_what_is_set_changes(config, assignments, wanted):
    found = rope_of("qwen3_next", assigned(config, assignments))
    assert {key: each for key, each in found.items() if key != "type"} == KEPT | wanted


@pytest.mark.parametrize(
    "assignments", [{"rope_scaling": LINEAR | {"factor": 8.0}}, {"rope_parameters.full_attention.factor": 8.0}]
)
def test_where_layers_differ_the_scaling_is_the_full_ones(assignments):
    sliding, full = {"rope_type": "default", "rope_theta": 7.0}, LINEAR | {"rope_theta": 500.0}
    config = {"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": sliding, "full_attention": full}}
    settings = with_both_ropes(assigned(with_both_ropes(config), assignments))
    found = AutoConfig.for_model(**settings).rope_parameters
    assert found == {"sliding_attention": sliding, "full_attention": full | {"factor": 8.0}}
