"""diffusers' training scripts: accelerate's `checkpoint-N`, in which each model has a folder with its own config."""

from __future__ import annotations

from collections.abc import Collection

from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.trainers.plain import PlainLoop
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

_DENOISERS = ("unet", "transformer", "controlnet", "t2iadapter")


class Diffusers(Trainer):
    name = "diffusers"
    title = "diffusers"
    main_models = _DENOISERS
    other_models = (*(f"{name}_ema" for name in _DENOISERS), "unet_target", "text_encoder", "text_encoder_2")
    has_default_model = False  # a script's result is the EMA, or needs the text encoder too

    def holds_models(self, name: str, names: Collection[str]) -> bool:
        """A pipeline's folder has the same folders, and is no save."""
        is_save = number_after(name, "checkpoint-") is not None or "random_states_0.pkl" in names
        has_models = any(each in names for each in self.main_models)
        return is_save and has_models and not any(each in names for each in ENTRY_POINTS)

    def role_of(self, path: str) -> FileRole | None:
        model, _, name = path.partition("/")
        return PlainLoop().role_of(name) if model in (*self.main_models, *self.other_models) else None
