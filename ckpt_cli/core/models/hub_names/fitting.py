"""Whether a table holds the keys and shapes that the config beside it needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.architecture import Architecture, Part, template
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.ties import broken_ties, remade_on_loading
from ckpt_cli.core.names import is_head, wrapper_pattern
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor, amended, is_extra_state
from ckpt_cli.core.table.keys import rekeyed

_INNER_WRAPPER = wrapper_pattern("torch", "lightning")
_OLD_BUFFERS = (".masked_bias", "position_ids", "rotary_emb.inv_freq")
_OLD_MASKS = ("attn.bias", "attention.bias")
_WIDTHS = ("hidden_size", "d_model", "n_embd")
_RERUN = "Run the same command with"


def unwrapped(table: Checkpoint) -> Checkpoint:
    """Without what wrappers put into its names, if only one reading makes them the names of its config's model."""
    if any(map(is_adapter_key, table.entries)):
        return table
    names = {name: _INNER_WRAPPER.sub("", name) for name in table.entries}
    is_plain = all(old == new for old, new in names.items())
    prefixes = (table.model if is_plain else replace(table.model, entries=dict.fromkeys(names.values()))).prefixes
    prefix = prefixes[0] if len(prefixes) == 1 else ""
    names = {old: name.removeprefix(prefix) for old, name in names.items()}
    if all(old == new for old, new in names.items()) or len(set(names.values())) < len(names):
        return table
    wrappers = sorted({prefix, *(each for name in names for each in _INNER_WRAPPER.findall(name))} - {""})
    note = f"Took {' and '.join(f'`{each}`' for each in wrappers)} out of the names, as the config's model has none."
    return amended(table, rekeyed(table.entries, names.__getitem__), [note])


def misfits(
    table: Checkpoint, architecture: Architecture, has_base: Collection[str], is_counted: Callable[[str], bool]
) -> Iterator[Problem]:
    """`table` has state-dict names and this config. `has_base` has the release's names, which belong.

    `is_counted` says of a list of layers that the derived shapes have confirmed its length.
    """
    path = str(architecture.config.location)
    tensors = {architecture.spelled(name): tensor for name, tensor in table.tensors.items()}
    strays = [
        name
        for name, tensor in table.tensors.items()
        if not (architecture.may_have(name) or architecture.matches("ignored", name) or name in has_base)
        and not (is_old_buffer(name, tensor) or is_extra_state(name))
    ]
    if strays:
        yield _strays(table, strays, architecture)
    if 2 * len(strays) > len(tensors):
        return
    faults = [fault for part in architecture.parts for fault in _faults(part, table, architecture, is_counted)]
    if faults:
        message = f"does not describe these weights, so they will not load as they are: {'; '.join(faults[:3])}"
        hint = "Export all of the model. If it was trained with other settings, give them with --set or --config."
        yield Problem("config-misfit", message, path, hint)


def tie_misfits(table: Checkpoint, architecture: Architecture) -> Iterator[Problem]:
    path = str(architecture.config.location)
    for target, source in broken_ties(table).items():
        message = f"ties {target} to {source}, but their values differ, and most loaders will use only one"
        yield Problem("config-misfit", message, path, "Set `tie_word_embeddings` to false in it.", (target,))


def is_old_buffer(name: str, entry: Entry) -> bool:
    """One that transformers once saved, and now makes for itself."""
    if not isinstance(entry, Tensor) or entry.role is Role.TRAINABLE:
        return False
    return name.endswith(_OLD_BUFFERS) or (name.endswith(_OLD_MASKS) and len(entry.shape) == 4)


def is_value_head(name: str) -> bool:
    """That of a policy under reinforcement learning, which the policy itself does without."""
    return name.partition(".")[0] in ("v_head", "value_head")


def adapter_misfit(table: Checkpoint, config: ModelConfig) -> Problem | None:
    names = [name for name in table.entries if is_adapter_key(name)]
    if not names:
        return None
    message = f"describes a plain model, so `from_pretrained` will not load PEFT's keys: {folded_text(names, 3)}"
    hint = f"{_RERUN} {hints.arguments('--format', 'peft')} for the adapter alone, or merge it with --merge-lora."
    return Problem("config-misfit", message, str(config.location), hint, tuple(names))


def _strays(table: Checkpoint, names: Sequence[str], architecture: Architecture) -> Problem:
    message = f"describes a {architecture.name}, so `from_pretrained` will not load {folded_text(names, 3)}"
    prefixes = table.model.prefixes
    if prefixes and "" not in prefixes:
        choices = (hints.arguments("--include", f"{each}*", "--strip-prefix", each) for each in prefixes)
        hint = f"There is more than one model. {_RERUN} {' or with '.join(choices)}."
    elif 2 * len(names) > len(table.tensors):
        hint = "It is another model's config, or the names need --rename or --strip-prefix."
    else:
        others = table.entries.keys() - set(names)
        roots = dict.fromkeys("".join(name.partition(".")[:2]) for name in names)
        # Globs choose among the names as saved, which may have had a wrapper's prefix.
        globs = [f"{root}*" if any(root in name for name in others) else f"*{root}*" for root in roots]
        flags = hints.arguments(*(word for glob in globs for word in ("--exclude", glob)))
        hint = f"{_RERUN} {flags} if the model does without them."
    return Problem("config-misfit", message, str(architecture.config.location), hint, tuple(names))


def stack_indices(table: Checkpoint, part: Part, stack: str, architecture: Architecture) -> dict[str, int]:
    """For each tensor in one list of layers, its layer."""
    prefix = f"{part.path}{stack}."
    inner = {name: architecture.spelled(name) for name in table.tensors}
    heads = {name: each[len(prefix) :].partition(".")[0] for name, each in inner.items() if each.startswith(prefix)}
    return {name: int(head) for name, head in heads.items() if head.isascii() and head.isdigit() and len(head) < 9}


def counts_in(part: Part, keys: Sequence[str]) -> dict[str, int]:
    """Nothing, unless the config gives all of `keys`: any of them may be the one that counts."""
    counts = {key: part.settings.get(key) for key in keys}
    known = {key: count for key, count in counts.items() if type(count) is int}
    return known if len(known) == len(counts) else {}


def _faults(
    part: Part, table: Checkpoint, architecture: Architecture, is_counted: Callable[[str], bool]
) -> Iterator[str]:
    for stack, keys in part.record.get("stacks", {}).items():
        indices, counts = stack_indices(table, part, stack, architecture), counts_in(part, keys)
        layers = {index for name, index in indices.items() if not architecture.matches("ignored", name)}
        spare, held = part.settings.get("num_nextn_predict_layers"), set(indices.values())
        spare = spare if type(spare) is int else 0
        if (
            counts
            and not is_counted(part.path + stack)
            and any(architecture.spelled(name).startswith(part.path) for name in table.tensors)
            and not any(
                sum(index < count for index in held) == count and max(layers, default=0) < count + spare
                for count in counts.values()
            )
        ):
            yield f"{keys[0]} is {counts[keys[0]]}, but {part.path}{stack} has {len(held)}"
    yield from _other_widths(part, table, architecture)
    if not part.has_own_settings:
        return
    found = {template(architecture.spelled(name)): (name, each) for name, each in table.tensors.items()}
    for inner, keys in part.record.get("sizes", {}).items():
        counts, own = counts_in(part, keys), template(part.path) + inner
        if own in found and counts and found[own][1].shape[:1] not in [(count,) for count in counts.values()]:
            name, tensor = found[own]
            yield f"{keys[0]} is {counts[keys[0]]:,}, but {name} is {shape_text(tensor.shape)}"
        name = f"{own}.weight"
        is_lacking = own not in found and not part.path and name in part.record.get("ties", ())
        if is_lacking and name not in remade_on_loading((), [name], architecture):
            yield f"it does not tie {name}, which is missing"


def _other_widths(part: Part, table: Checkpoint, architecture: Architecture) -> Iterator[str]:
    """Whatever a stack of layers is made of, some tensor of it has the model's width along an axis."""
    if not (part.has_own_settings and part.record.get("stacks")):
        return
    own = (each for name, each in table.tensors.items() if architecture.spelled(name).startswith(part.path))
    sizes = {size for tensor in own for size in tensor.shape}
    widths = {key: width for key in _WIDTHS if type(width := part.settings.get(key)) is int}
    if sizes and widths and sizes.isdisjoint(widths.values()):
        yield from (f"{key} is {width:,}, but no tensor is that wide" for key, width in widths.items())


def base_misfits(table: Checkpoint, base: Checkpoint, architecture: Architecture | None) -> Iterator[Problem]:
    """Both have the same naming. A head may differ from the base's, as that is what much training is for."""
    spelled = str if architecture is None else architecture.spelled
    own = {spelled(name): tensor for name, tensor in table.tensors.items()}
    wanted = {
        spelled(name): tensor
        for name, tensor in base.tensors.items()
        if not (is_head(name) or is_old_buffer(name, tensor) or tensor.tied_to)
        if not name.endswith(("num_batches_tracked", "final_logits_bias"))
    }
    if architecture is not None:
        tied = remade_on_loading(own, wanted, architecture)
        sized = {template(part.path) + name for part in architecture.parts for name in part.record.get("sizes", ())}
        wanted = {
            name: tensor
            for name, tensor in wanted.items()
            if architecture.has(name) and not architecture.matches("ignored", name)
            if (template(name) not in sized if name in own else name not in tied)
            if name in own or not architecture.matches("waived", name)
        }
    if missing := [name for name in wanted if name not in own]:
        message = f"has weights that the output lacks, and that a loader would make up: {folded_text(missing, 3)}"
        yield Problem("base-differs", message, str(base.location), None, tuple(missing))
    shapes = {name: (own[name].shape, each.shape) for name, each in wanted.items() if name in own}
    reshaped = [f"{name} {shape_text(a)} against {shape_text(b)}" for name, (a, b) in shapes.items() if a != b]
    if reshaped and not any(each.kind == "base-differs" for each in table.warnings):
        message = f"differs in shape from the output, so it may be another model: {folded_text(reshaped, 3)}"
        yield Problem("base-differs", message, str(base.location))
