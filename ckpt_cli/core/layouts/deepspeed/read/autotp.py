"""How AutoTP split the parameters that its record leaves out, as far as the release's source settles it.

Before 0.18.9, and until 0.19.3 under a transformers `tp_plan`, there is no record, and so nothing is settled.
0.18.9 to 0.19.3 list row-parallel layers and the weights of a spec with a `shape`.
0.19.4 and 0.19.5 also list what is not split. Fused layers of the automatic policy still pass for plain ones.
0.19.6 lists all but plain column-parallel layers, and from 0.19.7 an affine map describes those too.
"""

from __future__ import annotations

import re
from collections import defaultdict

from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile
from ckpt_cli.core.layouts.deepspeed.read.slice_record import (
    REPLICATED,
    ROWS,
    UNSUPPORTED,
    VOCABULARY,
    Patterns,
    SliceRecord,
)
from ckpt_cli.core.layouts.tensor_parallel.rules import (
    COLUMN_PARALLEL,
    GATED,
    REPLICATE,
    ROW_PARALLEL,
    Concatenate,
    MergeRule,
    Undecided,
)
from ckpt_cli.core.layouts.tensor_parallel.slices import SliceLikeness, Slices
from ckpt_cli.core.names import may_be_lookup_table
from ckpt_cli.core.table.checkpoint import Role

# The names by which `AutoTP._replace` picks a fused layer, or leaves a layer whole.
_FUSED_QKV = re.compile(r"qkv_proj|query_key_value|attn\.Wqkv|self_attn\.W_pack|c_attn")
_FUSED_MLP = re.compile(r"gate_up_proj|dense_h_to_4h")
_LEFT_WHOLE = re.compile(r"q_a_proj|kv_a_proj_with_mqa|(gate|router)\.weight$")
_PRESET_COLUMNS = re.compile(r"\.(([qkv]|gate|up|q_b|kv_b)_proj|w[13]|query_key_value|dense_h_to_4h)\.weight$")
_BLOCK = re.compile(r"(.*?\.)??[0-9]+\.")


def rules(slices: Slices, model: ModelFile, record: SliceRecord) -> dict[str, MergeRule | Undecided]:
    known = record.rules(slices)
    unlisted = [name for name, held in slices.tensors.items() if name not in known and held[0].role is not Role.BUFFER]
    weights = [name for name in unlisted if _is_matrix(name, slices)]
    biases = [name for name in unlisted if _leaf(name) == "bias"]
    likeness = slices.likeness([*weights, *biases])
    run = _Run(slices, model, record, likeness)
    known |= {name: rule for name in weights if (rule := run.rule_of_weight(name))}
    if UNSUPPORTED not in record.info and not run.has_specs and any(".lf_gate." in name for name in slices.tensors):
        yuan = Undecided("Yuan's heads are dealt out in an order that this release does not record")
        known |= {name: yuan for name in slices.tensors if name.endswith(("v_proj.weight", "o_proj.weight"))}
    # Only a matrix called `weight`, and its bias, are ever split.
    known |= {name: REPLICATE for name in unlisted if name not in likeness}
    for name in biases:
        weight = name.removesuffix("bias") + "weight"
        if weight in slices.tensors:
            known |= {name: rule} if (rule := _rule_of_bias(known.get(weight))) else {}
        elif likeness[name] is SliceLikeness.SAME:
            known[name] = REPLICATE
    return known


def _rule_of_bias(weight: MergeRule | Undecided | None) -> MergeRule | Undecided | None:
    if weight in (REPLICATE, ROW_PARALLEL):
        return REPLICATE
    is_by_rows = isinstance(weight, MergeRule) and isinstance(weight.how, Concatenate) and weight.how.dim == 0
    return weight if is_by_rows or isinstance(weight, Undecided) else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_matrix(name: str, slices: Slices) -> bool:
    return _leaf(name) == "weight" and name in slices.tensors and len(slices.tensors[name][0].shape) == 2


def _block(name: str) -> str | None:
    """The member of a ModuleList that holds it. The automatic policy splits every linear layer in such a block."""
    match = _BLOCK.match(name)
    return match[0] if match else None


def _parent(name: str) -> str:
    return "".join(part + "." for part in name.split(".")[:-2])


class _Run:
    def __init__(
        self, slices: Slices, model: ModelFile, record: SliceRecord, likeness: dict[str, SliceLikeness]
    ) -> None:
        self.slices, self.model, self.record, self.likeness = slices, model, record, likeness
        self.specs = model.setting("tensor_parallel", "partition_config", "layer_specs") or ()
        self.preset = model.setting("tensor_parallel", "preset_model")
        self.has_specs = bool(self.preset or model.setting("tensor_parallel", "partition_config"))
        self.lists_unsplit = any(_leaf(name) != "bias" for name in record.lists[REPLICATED].literal)
        rows = {name for name in slices.tensors if _is_matrix(name, slices) and record.lists[ROWS].find(name)}
        self.rows_by_parent = {_parent(name): name for name in sorted(rows)}
        self.widths: defaultdict[str | None, set[int]] = defaultdict(set)
        for name in rows:
            self.widths[_block(name)].add(slices.tensors[name][0].shape[0])

    def rule_of_weight(self, name: str) -> MergeRule | Undecided | None:
        """For a matrix that the record does not list. None leaves it to the user, with nothing more to say."""
        likeness = self.likeness[name]
        if self.record.has_unknown_names:  # then it may be listed after all, under another name
            return None
        if likeness is not SliceLikeness.DIFFERENT:
            if self.lists_unsplit or self._is_column(name):
                return Undecided("it should be split, but its slices look the same", {"it is split": COLUMN_PARALLEL})
            return REPLICATE if likeness is SliceLikeness.SAME else None
        if UNSUPPORTED in self.record.info:
            return COLUMN_PARALLEL
        if not self.model.setting("tensor_parallel", "autotp_size"):  # so nothing shows which policy split it
            return None
        if not self.has_specs and (fused := self._fused(name)):
            return fused
        return COLUMN_PARALLEL if self.lists_unsplit or self._is_column(name) else None

    def _fused(self, name: str) -> MergeRule | Undecided | None:
        """Under the automatic policy or a `tp_plan`, the layers whose slices may not be plain ranges."""
        if "gpt_neox.layers." in name:  # transformers' class, which every policy cuts into plain ranges
            return None
        if _FUSED_MLP.search(name):
            # Only from 0.19.4 can a record come from a `tp_plan`, which cuts a fused layer as a plain one.
            is_automatic = not self.lists_unsplit and self.model.version < (0, 19, 4)
            if is_automatic and name.endswith("gate_up_proj.weight"):
                return GATED if self._is_column(name) else None
            choices = {
                "it holds gate and up, and the automatic policy split it (Phi-3, GLM)": GATED,
                "it is not gated (Bloom, Falcon), or a tp_plan split it": COLUMN_PARALLEL,
            }
            return Undecided("the split of a fused layer is not recorded", choices)
        if not _FUSED_QKV.search(name):
            return None
        total, output = self.slices.total(name, 0), self.rows_by_parent.get(_parent(name))
        queries = self.slices.total(output, 1) if output else 0
        choices = {"its rows go head by head (Bloom, Falcon), or a tp_plan split it": COLUMN_PARALLEL}
        if 0 < queries < total:
            sizes = [queries, (total - queries) // 2, (total - queries) // 2]
            choices["they are all q, all k, all v (Phi-3, GLM, MPT, Qwen)"] = MergeRule(Concatenate(0, sizes))
        return Undecided("the split depends on the model's class, which is not recorded", choices)

    def _is_column(self, name: str) -> bool:
        """That the ranks differ is not enough: the copies of a layer that was not split can drift."""
        if self.record.lists[VOCABULARY].find(name):
            return True
        takes_hidden = self.slices.tensors[name][0].shape[1] in self.widths[_block(name)]
        if may_be_lookup_table(name.removeprefix(_block(name) or "")) or not (takes_hidden or "_b_proj" in name):
            return False
        if not self.has_specs:
            return _block(name) is not None and not _LEFT_WHOLE.search(name)
        for spec in self.specs:  # the first that matches decides, and a preset's come last
            try:
                is_matched = Patterns(spec["patterns"]).find(name)
            except ValueError:
                return False
            if is_matched:
                return str(spec.get("partition_type", "column")).lower() == "column" and not spec.get("model_types")
        return bool(self.preset and _PRESET_COLUMNS.search(name))
