"""Which weight of a base each part of an adapter belongs to, and what of it has no place there."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from math import prod

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.layers import LORA_BIAS, MAGNITUDE, TOKEN_ROWS, Adapter, AdapterLayer, adapters_of
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.matching.align import Alignment, ModuleTree, align
from ckpt_cli.core.models.architecture import Architecture, derived
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.models.ties import find_twins, recorded_ties, with_twins
from ckpt_cli.core.names import INDEX, LM_HEAD, is_head, is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended, with_config
from ckpt_cli.core.table.keys import rekeyed

_OWN_WEIGHTS = ("weight", "in_proj_weight")
_MOST_TARGETS = 4
_LEAF = re.compile(r"\.weight\..*|\.[^.]*$")
_STACK = re.compile(rf".*?(?={INDEX.pattern})")
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


@dataclass(frozen=True)
class Placement:
    """One way in which a layer's A and B fit a weight of the base."""

    layer: AdapterLayer
    weight: str
    is_transposed: bool
    """The weight is stored with its inputs first, as an embedding's or a `Conv1D`'s is."""
    experts: int
    is_parameter: bool
    """It is one of `target_parameters`."""

    @property
    def is_attention_output(self) -> bool:
        """MultiheadAttention adapts its `out_proj` itself, with its own settings."""
        return self.layer.path.endswith(".base_layer.out_proj")

    @property
    def settings_name(self) -> str:
        """The name that the config's targets and patterns are matched against."""
        if self.is_attention_output:
            return self.layer.module.removesuffix(".out_proj")
        return self.layer.module + (f".{self.weight.rpartition('.')[2]}" if self.is_parameter else "")


@dataclass(frozen=True)
class Misfit:
    key: str
    name: str
    """Of the module or weight, as the base would call it."""
    found: Shape
    wanted: Shape | None
    """None if the base has nothing of that name."""

    def __str__(self) -> str:
        if self.wanted is None:
            return f"{self.key} (not in the base)"
        return f"{self.key} {shape_text(self.found)} against {shape_text(self.wanted)}"


class Fit:
    """An adapter laid over a base. `alignment` is that of the base with `adapter.wrapped`."""

    def __init__(self, adapter: Adapter, alignment: Alignment) -> None:
        if alignment.doubts:
            raise CkptError.of(alignment.doubts)
        self.adapter, self.alignment, self.base = adapter, alignment, alignment.a
        self.dropped, self.added = alignment.shift.dropped, alignment.shift.added
        """What the base's names have in front that the adapter's lack, and the reverse."""
        self._twins = {name: group for group in recorded_ties(self.base) for name in group}
        self.misfits: list[Misfit] = []
        self.ways: list[list[tuple[Placement, ...]]] = []
        """For each adapted module, every way in which all its layers fit. Shapes may leave more than one."""
        self.token_rows: dict[str, AdapterLayer] = {}
        """By the weight whose rows they replace."""
        self._shapes = {name: tensor.shape for name, tensor in self.base.tensors.items()}
        self._take_stored_shapes()
        self._weights: defaultdict[str, list[str]] = defaultdict(list)
        for name, shape in self._shapes.items():
            weights = self._weights[name.rpartition(".")[0]]  # a module without a matrix is listed too
            if len(shape) > 1:
                weights.append(name)
        by_module: defaultdict[str, list[AdapterLayer]] = defaultdict(list)
        for layer in adapter.layers:
            by_module[self.home(layer.module)].append(layer)
        self._layers = dict(by_module)
        for module, layers in self._layers.items():
            self._place(module, layers)

    def home(self, name: str) -> str:
        """The base's name for one of the adapter's."""
        return self.alignment.moved_to_a(name)

    @cached_property
    def packed(self) -> set[str]:
        """Names of what the checkpoint holds of quantized layers, where the base has those weights in another form."""
        tensors = self.adapter.checkpoint.tensors
        held = {name: tensors[key] for name, key in self.adapter.held.items() if key in tensors}
        # Under ZeRO-3, bitsandbytes' codes lie in one column of a floating dtype, without their scales.
        columns = (name for name, each in held.items() if each.shape[1:] == (1,))
        coded = [name for name in columns if self._base_shape(self.home(name)) not in (None, held[name].shape)]
        coded += [name for name, each in held.items() if each.is_quantized]
        for name, each in held.items():
            if each.decoded_from and self.base.tensors.get(self.home(name), each).scheme is not each.scheme:
                coded.append(name)
        modules = {_LEAF.sub("", name) for name in coded}
        return {name for name in held if _LEAF.sub("", name) in modules and not name.endswith(".bias")}

    @cached_property
    def lacking(self) -> list[str]:
        """Modules and parameters of the base that the config says were trained, and that the adapter has nothing for.

        A base may hold parts that the trained model did not, so only the adapted stacks of layers are looked at.
        """
        config = self.adapter.config
        if config is None:
            return []
        stacks = {stack[0] for module in self._layers if (stack := _STACK.match(module))}
        every = {stack[0] for name in self.base.tensors if (stack := _STACK.match(name))}
        stacks = stacks if not stacks or stacks & every else every
        copied = {self.home(name) for name in self.adapter.copies}
        placed = {placement.weight for ways in self.ways for way in ways for placement in way}
        placed |= {weight for each in self.misfits for weight in self._weights.get(each.name, ())}
        lacking = []
        for name, tensor in self.base.tensors.items():
            own, stack = self.alignment.moved_to_b(name), _STACK.match(name)
            module, _, leaf = own.rpartition(".")
            if config.saves_copy_of(own):
                is_lacking = name not in copied and tensor.dtype.is_floating and leaf in ("weight", "bias")
                is_lacking &= stack is None or stack[0] in stacks
            else:
                is_target = config.targets_parameter(own) or (leaf == "weight" and config.targets_module(module))
                is_lacking = bool(is_target and stack and stack[0] in stacks and tensor.shape[1:])
                is_lacking &= name not in placed
            if is_lacking:
                lacking.append(name)
        if not lacking or self.base.model.architecture is None:
            return lacking
        # Only the base's files have some layers, such as those that predict further tokens.
        unloaded = dropped_on_loading(self.base, self.base.model.architecture)
        return [name for name in lacking if name not in unloaded]

    @cached_property
    def untargeted(self) -> list[Placement]:
        """Layers that the config does not ask for, so that PEFT would skip them on loading."""
        config = self.adapter.config
        return [
            each
            for ways in self.ways
            for each in ways[0]
            if config and not each.is_parameter and config.targets_module(each.settings_name) is False
            if not (config["ensure_weight_tying"] and len(self.twins(each.weight)) > 1)
        ]

    def shape_of(self, name: str) -> Shape:
        """In the trained model, where the vocabulary may be larger."""
        return self._shapes[name]

    def _base_shape(self, name: str) -> Shape | None:
        return self.base.tensors[name].shape if name in self.base.tensors else None

    def _take_stored_shapes(self) -> None:
        """What the checkpoint holds of the base may have more tokens, and a head's copy may have other labels."""
        adapter, tensors = self.adapter, self.adapter.checkpoint.tensors
        for own, key in [*adapter.held.items(), *adapter.copies.items()]:
            if key not in tensors or own in self.packed:
                continue
            name, tensor = self.home(own), tensors[key]
            wanted, is_copy = self._base_shape(name), adapter.copies.get(own) == key
            if wanted is None:
                is_untrained = tensor.role is Role.BUFFER or (tensor.role is Role.FROZEN and not INDEX.search(name))
                fits = is_head(name) or is_vocabulary(name) or is_untrained or not tensor.dtype.is_floating
            else:
                may_grow = is_vocabulary(name) or (is_head(name) and own in adapter.copies)
                is_row = name.endswith("final_logits_bias")
                fits = tensor.shape == wanted or (may_grow and (is_row or tensor.shape[1:] == wanted[1:]))
            if not fits:
                self.misfits.append(Misfit(key, name, tensor.shape, wanted))
            elif is_copy or wanted is None:
                self._shapes[name] = tensor.shape
            else:
                self._shapes.update(dict.fromkeys(self.twins(name), tensor.shape))

    def twins(self, name: str) -> Sequence[str]:
        """Every name of a tensor of the base, its first one first."""
        return self._twins.get(name, [name])

    def _place(self, module: str, layers: Sequence[AdapterLayer]) -> None:
        tensors, config = self.adapter.checkpoint.tensors, self.adapter.config
        keys = [key for layer in layers for key in layer.keys.values() if key in tensors]
        weights = self._weights.get(module, [])
        own = [name for name in weights if name.rpartition(".")[2] in _OWN_WEIGHTS]
        stem = layers[0].module
        targeted = [name for name in weights if config and config.targets_parameter(stem + name[len(module) :])]
        candidates = (targeted or own or (weights if config is None else []))[:_MOST_TARGETS]
        if not candidates:
            is_known = module in self._weights and not any(layer.factors for layer in layers)  # as LN tuning's norms
            if not is_known:
                self.misfits += [Misfit(key, module, tensors[key].shape, None) for key in keys]
            return
        for layer in layers:
            if (key := layer.keys.get(TOKEN_ROWS)) in tensors:
                self.token_rows[candidates[0]] = layer
                found = tensors[key].shape
                if found != (wanted := (*found[:1], *self._shapes[candidates[0]][1:])):
                    self.misfits.append(Misfit(key, module, found, wanted))
        paired = [layer for layer in layers if layer.factors and all(key in tensors for key in layer.keys.values())]
        judged = [
            (way, [misfit for placement in way for misfit in self._misfits(placement, module)])
            for way in self._conceivable(paired, candidates, bool(targeted) or not own)
        ]
        if ways := [way for way, misfits in judged if not misfits]:
            if paired:
                self.ways.append(ways)
        elif judged:
            self.misfits += min(judged, key=lambda each: len(each[1]))[1]
        else:
            self.misfits += [Misfit(key, module, tensors[key].shape, None) for key in keys]

    def _conceivable(
        self, layers: Sequence[AdapterLayer], weights: Sequence[str], is_parameter: bool
    ) -> Iterator[tuple[Placement, ...]]:
        """The keys do not say which parameter of a module a layer is for, nor which way round it is stored."""
        for order, is_transposed in product(permutations(weights, len(layers)), (False, True)):
            way = []
            for layer, weight in zip(layers, order, strict=True):
                shape = self._shapes[weight]
                is_stacked = is_parameter and len(shape) == 3
                may_turn = is_stacked or (len(shape) == 2 and not is_parameter)
                turned = layer.is_embedding or (is_transposed and may_turn)
                way.append(Placement(layer, weight, turned, shape[0] if is_stacked else 1, is_parameter))
            if not is_transposed or any(each.is_transposed and not each.layer.is_embedding for each in way):
                yield tuple(way)

    def _misfits(self, placement: Placement, module: str) -> Iterator[Misfit]:
        layer, shape = placement.layer, self._shapes[placement.weight]
        matrix = shape[1:] if placement.is_parameter and len(shape) == 3 else shape
        outputs, inputs, *kernel = matrix[::-1] if placement.is_transposed else matrix
        key_a, key_b = layer.factors
        width = next(iter(self.adapter.tensor(key_a).shape), 0)
        width = max(1, width // max(1, placement.experts)) * placement.experts
        wanted = {key_a: (width, inputs, *kernel), key_b: (outputs, width, *[1] * len(kernel))}
        for part in (LORA_BIAS, MAGNITUDE):
            if (key := layer.keys.get(part)) and prod(self.adapter.tensor(key).shape) != outputs:
                wanted[key] = (outputs,)
        for key, needed in wanted.items():
            if (found := self.adapter.tensor(key).shape) != needed:
                yield Misfit(key, module, found, needed)


def fit_to(adapter: Adapter, base: Checkpoint) -> Fit:
    """An adapter has the names that its release of transformers held in memory, which in 4 were those on disk."""
    if base.model.built is not None:
        return Fit(adapter, align(base, adapter.wrapped))
    base = with_config(base, _trained_config(adapter, base.model.config))
    return Fit(adapter, align(_as_loaded(base, adapter), adapter.wrapped, release=base))


def shape_misfits(alignment: Alignment) -> list[str]:
    """Where the shapes of a base differ from a checkpoint's.

    An adapter's A and B say what shape its frozen weights had, and an adapter may bring a larger vocabulary.
    """
    base, checkpoint = alignment.a, alignment.b
    if any(map(is_adapter_key, checkpoint.entries)):
        with contextlib.suppress(CkptError):  # several PeftModels in one module
            fits = [Fit(each, Alignment(base, ModuleTree(each.wrapped))) for each in adapters_of(checkpoint)]
            return [str(each) for fit in fits for each in fit.misfits if each.wanted is not None]
    return alignment.other_shapes


def with_memory_names(table: Checkpoint) -> Checkpoint:
    """The few models that have no mapping keep their own names. An adapter may not touch what they store otherwise."""
    try:
        return to_state_dict(table, table.model.config)
    except UnsupportedError:
        return table


def _trained_config(adapter: Adapter, config: ModelConfig | None) -> ModelConfig | None:
    """The base's config, naming the class that was trained: a classifier's base is usually a language model."""
    if config is None or config.model_type is None or adapter.config is None or not any(map(is_head, adapter.copies)):
        return config
    mapping, task = adapter.config["auto_mapping"], _TASKS.get(adapter.config["task_type"])
    named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    for name, record in derived()["classes"].items():
        if record.get("type") == config.model_type and (name.endswith(task) if task else name == named):
            return replace(config, settings={**config.settings, "architectures": [name]})
    return config


def _as_loaded(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The base as the trained model held it: under in-memory names, with its prefix and with every tied name."""
    base = with_memory_names(base)
    config, architecture = base.model.config, base.model.architecture
    if config is None or architecture is None:
        # Only a name can show that a model which transformers lacks has an output layer.
        adapted = [f"{layer.module}.weight" for layer in adapter.layers]
        if LM_HEAD not in {*adapter.copies, *adapter.held, *adapted, *base.entries}:
            return base
        return with_twins(base, find_twins(base, [LM_HEAD], base.model.usual_ties))
    base = _with_prefix(base, architecture)
    if config.settings.get("is_encoder_decoder"):  # they share their embeddings even where the config unties the head
        config = replace(config, settings={**config.settings, "tie_word_embeddings": True})
    tied = with_config(base, config)
    return with_twins(base, find_twins(tied, [name for group in tied.model.ties for name in group]))


def _with_prefix(base: Checkpoint, architecture: Architecture) -> Checkpoint:
    """`from_pretrained` adds or removes it, as between GPT-2's release and its model with a head."""
    prefix = architecture.prefix
    is_wanted = any(part.path == prefix for part in architecture.parts)
    if not prefix or not is_wanted or any(name.startswith(prefix) for name in base.entries):
        return base

    def spelled(name: str) -> str:
        return name if architecture.has(name) and architecture.spelled(name) == name else prefix + name

    return amended(base, rekeyed(base.entries, spelled))
