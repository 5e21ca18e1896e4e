"""Which tied weights are still one after the merge. PEFT's own merge adds both updates to the one shared tensor."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.adapters.merge.base import have_same_ends, is_shared_by_pattern, look_alike
from ckpt_cli.core.adapters.merge.product import Factor, Update
from ckpt_cli.core.adapters.merge.updates import Updates
from ckpt_cli.core.adapters.merge.weights import Weights
from ckpt_cli.core.adapters.placement import Fit
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import strided
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.architecture import architecture_of
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.table.checkpoint import Tensor

_GENERATING = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_TIED_BY_CLASS = ("nomic_bert",)  # the flag is no field of the config, where PEFT looks for it


class Ties:
    """`follows` gives, for each name that stays tied, the name whose values it has. `broken` lists the other ties."""

    def __init__(self, fit: Fit, weights: Weights, updates: Updates, config: ModelConfig | None) -> None:
        self._fit, self._weights, self._updates, self._config = fit, weights, updates, config
        adapter_config = fit.adapter.config
        assert adapter_config is not None
        self._is_ensured, self._task = bool(adapter_config["ensure_weight_tying"]), adapter_config["task_type"]
        self.follows: dict[str, str] = {}
        self.broken: list[Sequence[str]] = []
        for first in dict.fromkeys(each.tied_to for each in fit.base.tensors.values() if each.tied_to):
            names = fit.twins(first)
            # PEFT gives an embedding's trained rows, and its ensured copy, to whatever is tied to it.
            leader = next(filter(EMBEDDING.search, names), first)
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
            architecture = architecture_of(self._config, self._fit.base.entries)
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
        if (architecture := architecture_of(config, base.entries)) is not None:
            if shared := [name for name in changed if is_shared_by_pattern(name, architecture)]:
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
