"""Which adapter configs describe a sum that can be merged exactly. The lists hold for PEFT 0.22."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.health import without_alpha
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError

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
_USE_PEFT = "If PEFT can merge it, use its `merge_and_unload`."


def altered_by(config: AdapterConfig) -> str | None:
    """The method that changed the base's weights before training, if one did."""
    start = str(config["init_lora_weights"]).lower()
    return next((method for prefix, method in _ALTERING_STARTS.items() if start.startswith(prefix)), None)


def require_mergeable(config: AdapterConfig, has_whole_base: bool) -> None:
    if config.method != "LORA":
        message = f"is for {config.method or 'no PEFT method'}, and only LoRA can be merged"
        raise UnsupportedError("peft-method", message, config.location, _USE_PEFT)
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
        yield Problem("unmergeable", f"sets {key}: {what}. That cannot be merged exactly", path, _USE_PEFT)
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
        yield Problem("unmergeable", message, path, _USE_PEFT)
