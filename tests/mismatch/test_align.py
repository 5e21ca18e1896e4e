"""One alignment of two tables, and one record of a table's model, serve every command."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckpt_cli
from ckpt_cli.core.matching.align import align
from ckpt_cli.core.models.architecture import derived
from ckpt_cli.core.models.model import joined
from ckpt_cli.core.names import find_prefixes
from support import corpus
from support.cli import ckpt
from support.small_models import saved

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Its state dict, and its folder, in which the experts have other names."""
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2, tie_word_embeddings=True)
    model, folder = transformers.MixtralForCausalLM(config), tmp_path_factory.mktemp("mixtral")
    model.save_pretrained(folder)
    return model.state_dict(), folder


def table_of(path, state):
    return ckpt_cli.open_checkpoint(saved(path, state))


def test_prefixes_are_counted_by_the_names_that_they_uncover():
    names = ["net.a.weight", "net.b.weight", "ema.net.a.weight", "a.weight", "net.c.weight"]
    is_known = {"a.weight", "b.weight"}.__contains__
    assert find_prefixes(names, is_known) == {"net.": 2, "ema.net.": 1, "": 1}
    assert find_prefixes(names, is_known, deepest=1) == {"net.": 2, "": 1}


def test_ties_that_share_a_name_are_one():
    assert joined([("a", "b"), ("c", "d"), ("x", "y"), ("b", "c")]) == [["a", "b", "c", "d"], ["x", "y"]]


def test_the_model_is_resolved_once_and_never_outlives_its_names(mixtral):
    table = ckpt_cli.open_checkpoint(mixtral[1])
    assert (table.model.naming, table.model.prefixes) == ("hub", [""])
    assert table.model.ties == [["model.embed_tokens.weight", "lm_head.weight"]]
    assert replace(table, notes=["A note."]).model is table.model
    wrapped = replace(table, entries={f"policy.{name}": entry for name, entry in table.entries.items()})
    assert wrapped.model.config is table.model.config
    assert wrapped.model.prefixes == ["policy."]


def test_inspect_does_not_load_the_table_of_classes():
    derived.cache_clear()
    ckpt("inspect", corpus.source("hf-mixtral-z3")).expect(0)
    assert derived.cache_info().currsize == 0


@pytest.mark.parametrize("prefix", ["", "module.", "policy.model."])
def test_a_release_is_found_under_any_wrapper_and_the_other_naming(mixtral, tmp_path, prefix):
    state, folder = mixtral
    left_out = "model.norm.weight"
    run = table_of(tmp_path / "run.pt", {prefix + name: each for name, each in state.items() if name != left_out})
    found = align(ckpt_cli.open_checkpoint(folder), run)
    assert found.pairs == {name: prefix + name for name in state if name not in (left_out, "lm_head.weight")}
    assert found.leftovers == {left_out: prefix + left_out}
    assert (found.is_mapped, found.doubts, found.other_shapes) == (True, [], [])


def test_two_copies_of_the_model_are_a_doubt(mixtral, tmp_path):
    state, folder = mixtral
    both = {f"{copy}.{name}": each for copy in ("student", "teacher") for name, each in state.items()}
    (doubt,) = align(ckpt_cli.open_checkpoint(folder), table_of(tmp_path / "run.pt", both)).doubts
    assert doubt.kind == "ambiguous-key"


def test_a_naming_that_differs_only_in_its_last_parts_is_mapped(tmp_path):
    """BERT's first releases call a norm's parameters `gamma` and `beta`."""
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    model.save_pretrained(tmp_path / "hf")
    file = tmp_path / "hf" / "model.safetensors"
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): each
        for name, each in load_file(file).items()
    }
    save_file(old, file)
    torch.save(model.state_dict(), tmp_path / "run.pt")
    ckpt("diff-state", tmp_path / "run.pt", tmp_path / "hf").expect(0)
    ckpt("load-mismatch", tmp_path / "hf", tmp_path / "run.pt").expect(0)
