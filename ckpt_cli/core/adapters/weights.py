"""The weights that the updates are added to, and which tied ones are still one tensor after the merge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ckpt_cli.core.adapters.placement import Fit
from ckpt_cli.core.adapters.product import Factor, Update
from ckpt_cli.core.adapters.updates import Updates
from ckpt_cli.core.data.pieces import Data, Zeros
from ckpt_cli.core.data.tiles import strided
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.ties import have_same_ends, look_alike, recorded_ties
from ckpt_cli.core.names import EMBEDDING, LM_HEAD, is_vocabulary
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor
from ckpt_cli.core.table.likeness import differing

_LOGITS_BIAS = "final_logits_bias"
_GENERATING = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_TIED_BY_CLASS = ("nomic_bert",)  # the flag is no field of the config, where PEFT looks for it


def held_dtype(tensor: Tensor) -> DType:
    """In the model. A ZeRO tag's table has masters, and widens the rest."""
    if tensor.decoded_from is not None and tensor.held_as is not None:
        return tensor.held_as
    return tensor.copy.uncast.dtype if tensor.copy else tensor.stored_dtype


def commonest_dtype(tensors: Iterable[Tensor]) -> DType:
    sizes = Counter({FLOAT32: 0})
    for tensor in tensors:
        sizes[held_dtype(tensor)] += tensor.numel if tensor.holds_numbers and tensor.role is not Role.TRAINABLE else 0
    return sizes.most_common(1)[0][0]


class Weights:
    """`entries` has the base's names. `copied` are those that the adapter has a trained copy of."""

    def __init__(self, fit: Fit, is_base_chosen: bool) -> None:
        """With `is_base_chosen`, the user's base counts for more than what the checkpoint records as frozen."""
        self._fit, adapter = fit, fit.adapter
        stored = adapter.checkpoint.entries
        held = {fit.home(name): stored[key] for name, key in adapter.held.items() if name not in fit.packed}
        self._passed_over: dict[str, Tensor] = {
            name: entry
            for name, entry in held.items()
            if is_base_chosen and isinstance(entry, Tensor) and entry.role is Role.FROZEN and name in fit.base.tensors
            if not is_vocabulary(name)  # people set the rows of special tokens in place before they train
        }
        adapted = {fit.home(f"{layer.module}.weight") for layer in adapter.layers} if is_base_chosen else set()
        # A plain file does not say what was frozen, but a weight under a LoRA layer was.
        unmarked = {
            name: entry
            for name, entry in held.items()
            if name in adapted and isinstance(entry, Tensor) and entry.role is Role.UNKNOWN and not is_vocabulary(name)
        }
        own, base = {**self._passed_over, **unmarked}, fit.base.tensors
        pairs = {name: (each, base[name]) for name, each in own.items() if name in base and each.holds_numbers}
        self._differing = differing(pairs)
        # They may hold the update already. So if the user accepts that the base differs, it is the base that counts.
        self._maybe_fused = {name: unmarked[name] for name in self._differing if name in unmarked}
        self._passed_over |= self._maybe_fused
        held = {name: entry for name, entry in held.items() if name not in self._passed_over}
        # What a save has no values for is the base's, if training did not change it.
        held = {name: entry for name, entry in held.items() if not (isinstance(entry, Absent) and entry.is_untrained)}
        twins = {twin: entry for name, entry in held.items() for twin in fit.twins(name)}
        copies = {fit.home(name): stored[key] for name, key in adapter.copies.items()}
        self.entries: dict[str, Entry] = {**fit.base.entries, **twins, **held, **copies}
        self.copied = set(copies)
        self._pad_logits_bias()

    def _pad_logits_bias(self) -> None:
        """BART's is a buffer, which PEFT does not save. `resize_token_embeddings` gave it zeros for added tokens."""
        bias, head = self.entries.get(_LOGITS_BIAS), self.entries.get(LM_HEAD)
        if isinstance(bias, Tensor) and isinstance(head, Tensor) and head.shape and head.shape[0] > bias.numel:
            added = head.shape[0] - bias.numel
            parts = [cutting.reshape(bias, (1, bias.numel)), Tensor((1, added), Zeros(bias.dtype, added))]
            self.entries[_LOGITS_BIAS] = cutting.join(parts, 1)

    def warnings(self) -> Iterator[Problem]:
        base = self._fit.base
        if names := self._differing:
            message = f"is not what the checkpoint holds as its frozen weights: {folded_text(names, 4)}"
            hint = "If it is another model, leave out --base to merge into the ones that the checkpoint holds."
            if self._maybe_fused:
                hint += " If the checkpoint was saved with its LoRA fused, they hold the update already."
            yield Problem("base-differs", message, str(base.location), hint, tuple(names))


class MergedTies:
    """PEFT's own merge adds the updates of all tied names to their one tensor, which is not what was trained.

    `follows` gives, for each name that stays tied, the name whose values it has. `broken` lists the other ties.
    """

    def __init__(self, fit: Fit, weights: Weights, updates: Updates) -> None:
        self._fit, self._weights, self._updates, self._config = fit, weights, updates, fit.base.model.config
        adapter_config = fit.adapter.config
        assert adapter_config is not None
        self._is_ensured, self._task = bool(adapter_config["ensure_weight_tying"]), adapter_config["task_type"]
        self.follows: dict[str, str] = {}
        self.broken: list[Sequence[str]] = []
        for names in recorded_ties(fit.base):
            # PEFT gives an embedding's trained rows, and its ensured copy, to whatever is tied to it.
            leader = next(filter(EMBEDDING.search, names), names[0])
            others = [name for name in names if name != leader]
            if all(self._is_same(leader, name) for name in others):
                self._require_followed(leader, others)
                self.follows |= dict.fromkeys(others, leader)
            else:
                self._require_untiable(names)
                self.broken.append(names)
        self._require_known_twins()

    def _is_same(self, leader: str, name: str) -> bool:
        weights, sums, rows = self._weights, self._updates.sums, self._updates.token_rows
        one, other = weights.entries[leader], weights.entries[name]
        if not isinstance(one, Tensor) or not isinstance(other, Tensor):
            return True  # it has no values, which is refused by name later
        if name in weights.copied:
            is_same = self._is_ensured and leader in weights.copied and look_alike(one, other)
        else:
            is_same = self._is_ensured if leader in weights.copied else look_alike(one, other)
        if name in rows:
            is_same &= leader in rows and rows[name].indices == rows[leader].indices
            is_same = is_same and have_same_ends(rows[name].rows, rows[leader].rows)
        if name in sums or leader in sums:
            is_same = is_same and name in sums and leader in sums and self._are_same(sums[leader], sums[name])
        return is_same

    def _are_same(self, one: Update, other: Update) -> bool:
        """With `ensure_weight_tying` they start as one, but ZeRO gives each a place of its own, and they drift."""
        if not self._is_ensured or one.magnitude or other.magnitude or one.scale != other.scale:
            return False
        pairs = ((one.rows, other.rows), (one.columns, other.columns))
        return all(a.rank == b.rank and have_same_ends(_by_rows(a), _by_rows(b)) for a, b in pairs)

    def _require_followed(self, leader: str, others: Sequence[str]) -> None:
        """PEFT 0.22 overlooks a tie that only an inner model declares, as in BLIP-2. Its file does not show that."""
        trained = {*self._updates.token_rows, *self._weights.copied}
        if leader in trained and not trained.issuperset(others):
            architecture = self._fit.base.model.architecture
            outer = architecture.parts[0] if architecture else None
            if outer is not None and (not outer.record.get("ties") or outer.model_type in _TIED_BY_CLASS):
                self._refuse([leader, *others], "no file says whether PEFT carried that over to the other")

    def _require_untiable(self, names: Sequence[str]) -> None:
        updates, config = self._updates, self._config
        if config is not None and config.settings.get("is_encoder_decoder") and len(names) > 2:
            self._refuse(names, "the config of an encoder-decoder that shares its embeddings cannot untie them")
        if config is not None and not all(map(is_vocabulary, names)):
            self._refuse(
                names, "a config unties only an embedding and its output layer, which these are not known to be"
            )
        with_rows = [name for name in names if name in updates.token_rows]
        if with_rows and any(name in updates.sums or name in self._weights.copied for name in names):
            self._refuse(names, "trainable tokens are mixed with other training of them")

    def _require_known_twins(self) -> None:
        """A weight that changes must not be handed, on loading, to a module that the base's files do not name."""
        base, config = self._fit.base, self._config
        copied = set() if self._is_ensured else self._weights.copied
        changed = [name for name in base.tensors if name in self._updates.sums or name in copied]
        if (architecture := base.model.architecture) is not None:
            if shared := [name for name in changed if architecture.is_shared_by_pattern(name)]:
                self._refuse(shared, "the model shares them among several of its layers")
            return
        tie = config.settings.get("tie_word_embeddings") if config else None
        tables = [name for name in changed if EMBEDDING.search(name)]
        shapes = [tensor.shape for tensor in base.tensors.values()]
        is_headless = any(shapes.count(base.tensors[name].shape) == 1 for name in tables)
        if is_headless and (tie or (tie is None and self._task in _GENERATING)):
            hint = (
                "Give as --base a folder with its config.json, or a base that has the output layer under its own name."
            )
            self._refuse(tables, "the name of the output layer that shares them is not known", hint)

    def _refuse(self, names: Sequence[str], reason: str, hint: str = "Keep the adapter apart from its base.") -> None:
        message = f"changes tied weights in one place only, and {reason}: {folded_text(names, 4)}"
        raise UnsupportedError("unmergeable", message, self._fit.adapter.checkpoint.location, hint, tensors=names)


def _by_rows(factor: Factor) -> Data:
    return factor.data if factor.is_b else strided(factor.data, 0, (factor.length, factor.rank), (1, factor.length))
