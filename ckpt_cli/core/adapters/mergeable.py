"""Refuses an adapter's config or a base that cannot be merged exactly. The lists of settings hold for PEFT 0.22."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.health import without_alpha
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.placement import Fit, Misfit
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint

_FOLLOWED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("fan_in_fan_out", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
}
# These describe the run, or take effect only through another setting.
_IDLE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
}
_REFUSED = {
    "alora_invocation_tokens": "aLoRA, which acts only on the tokens after its invocation",
    "arrow_config": "Arrow, which routes each token among several adapters",
    "use_qalora": "QA-LoRA, which pools the inputs of a quantized layer",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA, which alters the base and has singular values of its own",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "LoRA on Megatron's parallel layers",
    "layer_replication": "layer replication, which gives the model more layers than its base",
}
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_ALTERING_STARTS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "loftq": "LoftQ",
    "corda": "CorDA",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
USE_PEFT = "If PEFT can merge it, use its `merge_and_unload`."
GIVE_16_BIT = "Give the 16-bit model that it was made from as --base."


def altered_by(config: AdapterConfig) -> str | None:
    """The method that changed the base's weights before training, if one did."""
    start = str(config["init_lora_weights"]).lower()
    return next((method for prefix, method in _ALTERING_STARTS.items() if start.startswith(prefix)), None)


def require_mergeable(config: AdapterConfig, has_whole_base: bool) -> None:
    if config.method != "LORA":
        message = f"is for {config.method or 'no PEFT method'}, and only LoRA can be merged"
        raise UnsupportedError("peft-method", message, config.location, USE_PEFT)
    if problems := list(_unmergeable(config, has_whole_base)):
        raise UnsupportedError.of(problems)
    for setting, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if config[setting] is None:
            raise config.bad(f"has no {setting}, and the size of the update cannot be known without it")
        for value in (config[setting], *(config[patterns] or {}).values()):
            if not -math.inf < value < 1e30 or (setting == "r" and (value < 1 or value % 1)):
                raise config.bad(f"gives {setting} as {value}")
    if problems := without_alpha(config):
        raise CkptError.of([replace(each, kind="bad-config") for each in problems])


def _unmergeable(config: AdapterConfig, has_whole_base: bool) -> Iterator[Problem]:
    path, start = str(config.location), config["init_lora_weights"]
    for key, value in config.settings.items():
        if key in _FOLLOWED or key in _IDLE or value is None or value is False or value in ([], {}):
            continue
        what = _REFUSED.get(key, "a setting that we do not know, and that may change what the adapter computes")
        yield Problem("unmergeable", f"sets {key}: {what}. That cannot be merged exactly", path, USE_PEFT)
    if method := altered_by(config):
        if not has_whole_base:
            message = f"says that {method} altered the base before training, so the adapter does not fit the original"
            hint = (
                "Merge from a checkpoint that holds its frozen weights, or convert the adapter to plain LoRA with "
                "PEFT's `path_initial_model_for_weight_conversion`."
            )
            yield Problem("unmergeable", message, path, hint)
    elif str(start).lower() not in _PLAIN_STARTS:
        message = f"sets init_lora_weights to {start!r:.60}, which we do not know, and which may have altered the base"
        yield Problem("unmergeable", message, path, USE_PEFT)


def require_plain(base: Checkpoint) -> None:
    if any(map(is_adapter_key, base.entries)):
        message = "holds an adapter itself, so it is no base"
        raise CkptError("base-differs", message, base.location, "Give the model that training began with as --base.")
    if parts := base.parts:
        raise CkptError.of(parts)


def require_fit(fit: Fit, new_keys: Sequence[str], is_own_base: bool) -> None:
    """Raises unless all of the adapter has a place. `new_keys` are globs of weights that training added."""
    adapter = fit.adapter
    stored = {*adapter.copies.values(), *adapter.held.values()}

    def is_new(misfit: Misfit) -> bool:
        is_named = any(fnmatchcase(name, glob) for name in (misfit.key, misfit.name) for glob in new_keys)
        return is_named and misfit.wanted is None and misfit.key in stored

    misfits = [each for each in fit.misfits if not is_new(each)]
    # Without its in-memory names, even the right base seems to lack layers.
    if any(each.wanted is None for each in misfits) and (obstacle := fit.alignment.obstacle):
        message = f"stores adapted weights under other names than the adapter's, and {obstacle.message}"
        hint = "Merge from a checkpoint that holds its frozen weights, or use PEFT's `merge_and_unload`."
        raise UnsupportedError("unmergeable", message, fit.base.location, hint)
    if misfits or (fit.dropped and fit.added):
        raise _misfit_error(fit, misfits, is_own_base)


def _misfit_error(fit: Fit, misfits: Sequence[Misfit], is_own_base: bool) -> CkptError:
    adapter, tensors = fit.adapter, fit.adapter.checkpoint.tensors
    kernels = [layer.factors for layer in adapter.layers if layer.factors and {*layer.factors} <= tensors.keys()]
    if grouped := [a for a, b in kernels if tensors[a].shape[2:] and tensors[b].shape[1:2] < tensors[a].shape[:1]]:
        message = f"adapts convolutions with groups, whose update no such kernel can hold: {folded_text(grouped, 4)}"
        return UnsupportedError("unmergeable", message, adapter.checkpoint.location, tensors=grouped)
    reshaped = [each for each in misfits if each.wanted is not None]
    homeless = [each.key for each in misfits if each.wanted is None]
    causes = []
    if reshaped:
        causes.append(f"other shapes: {some_of(reshaped, 6)}")
    if homeless:
        causes.append(f"no place for: {folded_text(homeless, 4)}")
    causes = causes or [f"other names: `{fit.dropped}` where the adapter has `{fit.added}`"]
    hint = "Give the model that training began with as --base."
    if any(is_vocabulary(f"{each.name}.weight") for each in reshaped):
        hint += " If tokens were added, it must have them: their frozen rows are not in this checkpoint."
    if not is_own_base:
        check = hints.command("load-mismatch", adapter.checkpoint.location, fit.base.location)
        hint += f" {check} lists every difference, and any rename that helps."
    message = f"does not fit the adapter. It has {'; and '.join(causes)}"
    return CkptError("base-differs", message, fit.base.location, hint, tensors=[each.key for each in misfits])
