"""Each family maps both ways. Sizes are unequal, since square matrices hide a missed transpose."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ckpt_cli
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models import families
from ckpt_cli.core.models.config import read_config
from ckpt_cli.core.models.families import decoders
from ckpt_cli.core.models.families.decoders import HIDDEN, INNER, DecoderType, Weight
from ckpt_cli.core.models.families.family import Family
from ckpt_cli.core.models.families.megatron import MEGATRON
from ckpt_cli.core.models.families.megatron import rules as megatron
from ckpt_cli.core.models.mapping.declare import chunk, rule, stack, transpose
from support import corpus
from support.cli import ckpt
from support.trainers import CASES, assert_same_logits, run_of

SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"vocab_size": 37, "num_hidden_layers": 11, "attention_bias": False, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 7, "shared_expert_intermediate_size": 9}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 3}
LATENT = {"q_lora_rank": 5, "kv_lora_rank": 9, "qk_nope_head_dim": 3, "qk_rope_head_dim": 4, "v_head_dim": 7}
MORE_SIZES = {
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3},
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), EXPERTS | {"mlp_only_layers": [0], "decoder_sparse_step": 2}),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), EXPERTS | LINEAR),
    "deepseek_v3": LATENT | {"n_routed_experts": 3, "moe_intermediate_size": 7, "n_shared_experts": 2},
}
STORED = ["megatron-dist-llama", "megatron-ranks-mistral", "megatron-ranks-qwen2", "megatron-dist-qwen3"]
STORED += ["mcore0.19-dist-llama", "torchtitan-llama", "torchtitan-qwen3", "torchtitan0.4-llama", "torchtitan0.4-qwen3"]


def values(table):
    return {name: torch.tensor(table.read(name)) for name in table.tensors}


def model_in(folder, model_type, **settings):
    """A random model of transformers: its state dict, that as a table, and its config."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | MORE_SIZES.get(model_type, {}) | settings)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    # One can be added to these, and taken away again, exactly.
    state = {name: torch.randint(-(2**20), 2**20, each.shape) / 2**20 for name, each in shapes.items()}
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    table = ckpt_cli.open_checkpoint(folder)
    return state, table, table.model.config


@pytest.mark.parametrize(
    ("dialect", "model_type"),
    [(dialect, family.decoder_type.model_type) for dialect in families.DIALECTS for family in dialect.families],
    ids=lambda each: each if isinstance(each, str) else each.title,
)
def test_there_and_back(dialect, model_type, tmp_path):
    state, table, config = model_in(tmp_path, model_type)
    own = dialect.from_transformers(table, config)
    assert not own.entries.keys() & state.keys()
    corpus.assert_same_bits(values(dialect.to_transformers(own, config)), state)


@pytest.mark.parametrize("case", STORED)
def test_the_way_back_gives_what_the_trainer_saved(case):
    saved = ckpt_cli.open_checkpoint(run_of(case))
    dialect, config = families.dialect_of(saved), read_config(Location(str(CASES / case / "base/config.json")))
    back = values(dialect.from_transformers(families.as_transformers(saved, config), config, like=saved))
    wanted = values(dialect.own(saved))
    for name in wanted.keys() & {"embedding.word_embeddings.weight", "output_layer.weight"}:
        wanted[name] = wanted[name][: config.vocabulary]
    if config.settings.get("tie_word_embeddings"):  # a trainer need not save a tied head
        back = {name: each for name, each in back.items() if name in wanted or not re.match("output|lm_head", name)}
    corpus.assert_same_bits(back, wanted)


def test_rules_can_stack_transpose_and_fuse_experts(tmp_path):
    experts = [
        Weight("mlp.gate.weight", ("num_local_experts", HIDDEN)),
        Weight("mlp.experts.gate_up_proj", ("num_local_experts", f"2 * {INNER}", HIDDEN)),
        Weight("mlp.experts.down_proj", ("num_local_experts", HIDDEN, INNER)),
    ]
    rules = [
        *megatron.ALL_BUT_MLP,
        megatron.layer("router", "mlp.gate.weight"),
        megatron.layer(["gate*", "up*"], "mlp.experts.gate_up_proj", stack(0), chunk(1).inverse()),
        megatron.layer("down.*", "mlp.experts.down_proj", stack(0), transpose(1, 2)),
    ]
    family = Family(DecoderType("mixtral", [*decoders.attention(), *experts, *decoders.NORMS]), rules)
    dialect = replace(MEGATRON, families=[family])
    state, table, config = model_in(tmp_path, "mixtral", num_local_experts=12, num_hidden_layers=2)
    own = dialect.from_transformers(table, config)
    found = values(own)
    assert torch.equal(found["decoder.layers.1.up10"], state["model.layers.1.mlp.experts.gate_up_proj"][10, 20:])
    assert torch.equal(found["decoder.layers.1.down.2"], state["model.layers.1.mlp.experts.down_proj"][2].T)
    corpus.assert_same_bits(values(dialect.to_transformers(own, config)), state)
    lacking = replace(own, entries={name: each for name, each in own.entries.items() if not name.endswith("1.up3")})
    with pytest.raises(ckpt_cli.CkptError, match="only some parts"):
        dialect.to_transformers(lacking, config)


def test_one_weight_under_two_of_a_trainers_names_is_refused(tmp_path):
    _, table, config = model_in(tmp_path, "llama", num_hidden_layers=1)
    own = MEGATRON.from_transformers(table, config)
    second = {"decoder.layers.0.mlp.linear_fc1.layer_norm_weight": own.entries["decoder.final_layernorm.weight"]}
    with pytest.raises(ckpt_cli.CkptError, match="one weight under both namings"):
        MEGATRON.to_transformers(replace(own, entries={**own.entries, **second}), config)


@pytest.mark.parametrize(("own", "theirs"), [("a.{layer}", "b"), ("a", ["b", "c"])])
def test_a_rule_without_a_way_back_cannot_be_declared(own, theirs):
    with pytest.raises(ValueError, match="the rule for a"):
        rule(own, theirs)


def test_the_manuals_recipe_adds_a_family(tmp_path, monkeypatch):
    section = (corpus.ROOT / "docs/architecture.md").read_text().partition("## Adding a family")[2]
    module = dict(vars(megatron))
    exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], module)
    monkeypatch.setattr(families, "DIALECTS", [replace(MEGATRON, families=[module["PHI3"]])])
    case = "megatron-dist-llama"
    config = shutil.copytree(CASES / case / "base", tmp_path / "base") / "config.json"
    phi3 = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | phi3))
    ckpt("convert-zero", run_of(case), tmp_path / "out", "--base", config.parent, "--strict").expect(0)
    assert_same_logits(case, tmp_path / "out")
