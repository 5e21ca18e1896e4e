"""A config's rotary embedding, in whichever of transformers' two spellings it has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.models.families.decoders import Decoder, Settings
from ckpt_cli.core.models.rope import with_both_ropes

LLAMA3: Settings = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_WIDEST_HEAD = 4096


class Rotation:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._settings = decoder, with_both_ropes(decoder.settings)
        scaling = self._settings.get("rope_scaling")
        self.scaling: Settings = scaling if isinstance(scaling, dict) else {}
        self.kind = self.scaling.get("rope_type", self.scaling.get("type", "default"))
        self.theta = self._number("rope_theta", {**self._settings, **self.scaling})

    def frequencies(self) -> list[float]:
        """Of each pair of a head's rows. Empty under any other scaling than Llama 3.1's."""
        if self.kind not in ("default", "llama3"):
            return []
        return self.frequencies_with(self.scaling if self.kind == "llama3" else None, self.theta)

    def frequencies_with(self, llama3: Settings | None, theta: float) -> list[float]:
        size = min(self._decoder.size("head_dim"), _WIDEST_HEAD)
        plain = [theta ** (-row / size) for row in range(0, size, 2)]
        if llama3 is None:
            return plain
        factor, low, high, length = (self._number(key, llama3) for key in list(LLAMA3)[1:])
        turns = [length * each / math.tau for each in plain]
        kept = [1 if each >= high else 0 if each <= low else (each - low) / (high - low) for each in turns]
        return [each * (share + (1 - share) / factor) for each, share in zip(plain, kept, strict=True)]

    def changes_for(self, scaling: Settings | None, theta: float) -> dict[str, Any]:
        """They set both spellings, since either may hide the other."""
        scaling = {key: each for key, each in (scaling or {}).items() if key != "rope_theta"}
        changes: dict[str, Any] = {"rope_theta": theta, "rope_scaling": scaling or None}
        if self._settings.get("rope_parameters"):
            changes["rope_parameters"] = {"rope_type": "default", **scaling, "rope_theta": theta}
        return changes

    def _number(self, key: str, section: Settings) -> float:
        if not is_amount(value := section.get(key)):
            message = f"its RoPE has the {key} {value!r:.40}; expected a number above 0"
            raise CkptError("bad-config", message, self._decoder.config.location)
        return float(section[key])


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


def are_close(these: Sequence[float], those: Sequence[float]) -> bool:
    """As close as a table in fp32 can show."""
    return len(these) == len(those) and all(
        math.isclose(one, other, rel_tol=1e-4) for one, other in zip(these, those, strict=True)
    )
