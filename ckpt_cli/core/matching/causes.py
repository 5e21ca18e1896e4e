"""Names the reason why a key is missing, unexpected or of another shape."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property

from ckpt_cli.core.adapters.keys import is_adapter_alone, is_adapter_key
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.matching.report import Cause
from ckpt_cli.core.names import INDEX, is_head, may_be_lookup_table
from ckpt_cli.core.runs.missing import fill_hint, rebuild_hint
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, is_extra_state

_RESIZE = "--resize --output OUT copies the part that overlaps, and takes the rest from the model."
_TOKEN_WORDS = re.compile(r"(?<![a-z])(shared|tok|vocab|lm_head|predictions)(?![a-z])")
_POSITIONS = re.compile(r"(?<![a-z])(pos|position|positions|patch|token_type|wpe|relative_attention_bias)(?![a-z])")


def _warm_start(kind: str, message: str, lead: str = "") -> Cause:
    hint = f"{lead}For a warm start, --min-coverage sets the bar"
    fill = "--fill --output OUT takes the rest from the model"
    return Cause(kind, message, f"{hint}; {fill}.", without_fill=Cause(kind, message, f"{hint}."))


TIED = Cause("tied", "Tied to a weight that loads under another name", is_harmless=True)
COUNTER = Cause("batch-counter", "BatchNorm's `num_batches_tracked`, which holds no weights", is_harmless=True)
STALE = Cause("stale-buffer", "Buffers that the model now makes for itself", is_harmless=True)
WAIVED = Cause("waived", "Keys that the model's class tells transformers to ignore", is_harmless=True)
TRANSPOSED = Cause(
    "transposed",
    "Transposed matrices, as between `Conv1D` and `Linear`",
    "Transpose them with --post-process. Square ones are probably transposed too, which no shape can show.",
)
_NEW_HEAD = _warm_start("head", "Another task head", "A new head is trained from scratch. ")
_OTHER_SHAPE = Cause("shape", "Other shapes", "Check that the model's config is the one that was trained.")
_EXTRA_STATE = Cause("extra-state", "Extra state on one side only", "safetensors files hold only tensors.")
_NOT_IN_CHECKPOINT = _warm_start("missing", "Not in the checkpoint")
_NOT_IN_MODEL = Cause("unexpected", "Not in the model", "--exclude GLOB leaves them out.")
_ADAPTER_ALONE = Cause(
    "adapter",
    "An adapter without its base",
    "Load the base model first, then the adapter with `PeftModel.from_pretrained`.",
)
_ADAPTER_UNUSED = Cause(
    "adapter",
    "Adapter weights that the model has no place for",
    "Wrap the model with PEFT, or merge the adapter with --merge-lora. Without them, the fine-tuning is lost.",
)
_ADAPTER_NEW = _warm_start("adapter", "The model's adapter is not in the checkpoint")


def base_prefix(prefix: str) -> Cause:
    message = f"The base model's prefix `{prefix}`, which `from_pretrained` adds or removes itself"
    return Cause("base-prefix", message, "`load_state_dict` does not: it needs the rename.", is_harmless=True)


def of_rename(rename: Rename) -> Cause:
    what = (
        "A wrapper" if rename.cause == "wrapper" else "Other names" if rename.doubt is None else "Perhaps other names"
    )
    return Cause(rename.cause, f"{what}: these match once {rename.description}")


@cache
def _without_values(reason: str) -> Cause:
    return Cause("not-saved", f"No values: {reason}")


@cache
def _resized(noun: str, kind: str, saved: int, wanted: int) -> Cause:
    return Cause(kind, f"{noun}: {saved:,} rows in the checkpoint, {wanted:,} in the model", _RESIZE)


class Diagnosis:
    """Causes for the keys that no rename explains. `names` gives the checkpoint's keys as the model would."""

    def __init__(self, checkpoint: Checkpoint, model: Checkpoint, names: Mapping[str, str]) -> None:
        self._checkpoint, self._model, self._names = checkpoint, model, names

    def missing(self, name: str) -> Cause:
        run = self._checkpoint.run
        if is_extra_state(name):
            return _EXTRA_STATE
        if self._is_adapter_alone:
            return _ADAPTER_ALONE
        if is_adapter_key(name):
            return _ADAPTER_NEW
        if run.excludes_frozen:
            return self._frozen
        return self._layer_count(name) or (_NEW_HEAD if is_head(name) else _NOT_IN_CHECKPOINT)

    def unexpected(self, saved_name: str) -> Cause:
        name = self._names.get(saved_name, saved_name)
        if is_extra_state(name):
            return _EXTRA_STATE
        if is_adapter_key(name):
            return _ADAPTER_ALONE if self._is_adapter_alone else _ADAPTER_UNUSED
        return self._layer_count(name) or (_NEW_HEAD if is_head(name) else _NOT_IN_MODEL)

    def absent(self, entry: Absent, is_the_models: bool) -> Cause:
        return self._hollow[is_the_models] if entry.is_hollow else _without_values(entry.reason)

    def other_shape(self, name: str, saved: Shape, wanted: Shape) -> Cause:
        if len(saved) == 2 and saved[::-1] == wanted:
            return TRANSPOSED
        if len(saved) != len(wanted) or saved[1:] != wanted[1:]:
            return _OTHER_SHAPE
        if (saved[0], wanted[0]) in self._vocabularies:
            return _resized("A resized vocabulary", "vocabulary", saved[0], wanted[0])
        if is_head(name):
            return _resized("A task head of another size", "head", saved[0], wanted[0])
        return _OTHER_SHAPE

    @cached_property
    def _vocabularies(self) -> set[tuple[int, int]]:
        found = set()
        for saved_name, saved in self._checkpoint.tensors.items():
            name = self._names.get(saved_name, saved_name)
            wanted = self._model.tensors.get(name)
            is_table = wanted is not None and len(saved.shape) == 2 and saved.shape[1:] == wanted.shape[1:]
            if wanted is not None and is_table and _may_have_token_rows(name):
                found.add((saved.shape[0], wanted.shape[0]))
        return found

    @cached_property
    def _frozen(self) -> Cause:
        return Cause(
            "not-saved", "The checkpoint was saved with `exclude_frozen_parameters`", fill_hint(self._checkpoint)
        )

    @cached_property
    def _hollow(self) -> list[Cause]:
        return [
            Cause(
                "hollow", "The checkpoint is hollow: ZeRO-3 left these with shape [0]", rebuild_hint(self._checkpoint)
            ),
            Cause("hollow", "The model is hollow: ZeRO-3 left these with shape [0]", "Give its config.json instead."),
        ]

    @cached_property
    def _is_adapter_alone(self) -> bool:
        return is_adapter_alone(self._checkpoint.tensors)

    @cached_property
    def _stacks(self) -> Sequence[Mapping[str, set[str]]]:
        return [_stacks(self._names.get(name, name) for name in self._checkpoint.entries), _stacks(self._model.entries)]

    @cached_property
    def _layer_causes(self) -> dict[str, Cause]:
        saved, wanted = self._stacks
        return {
            stack: Cause(
                "layer-count",
                f"Another layer count: {len(saved[stack]):,} in the checkpoint, {len(wanted[stack]):,} in the model",
                "Check the number of layers in the model's config.",
            )
            for stack in saved.keys() & wanted.keys()
            if len(saved[stack]) != len(wanted[stack])
        }

    def _layer_count(self, name: str) -> Cause | None:
        for index in INDEX.finditer(name):
            stack = name[: index.start()]
            if stack in self._layer_causes and not all(index[0] in side[stack] for side in self._stacks):
                return self._layer_causes[stack]
        return None


def _stacks(names: Iterable[str]) -> dict[str, set[str]]:
    """The numbers under each list of layers that is not itself inside one."""
    stacks = defaultdict(set)
    for name in names:
        if index := INDEX.search(name):
            stacks[name[: index.start()]].add(index[0])
    return stacks


def _may_have_token_rows(name: str) -> bool:
    """Looser than `is_vocabulary`, since it only names the cause of a difference."""
    return bool(may_be_lookup_table(name) or _TOKEN_WORDS.search(name)) and not _POSITIONS.search(name)
