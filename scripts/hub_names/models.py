"""Every model class of the installed transformers, and configs to build each from."""

from __future__ import annotations

import contextlib
import copy
import importlib
import pkgutil
import re
import warnings
from collections.abc import Iterator, Sequence

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

LAYER_FIELD = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
# These hold two models of the user's choice, so they have no default config.
_PAIRS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
    "rag": {"question_encoder": "dpr", "generator": "bart"},
    "musicgen": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"},
    "musicgen_melody": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_melody_decoder"},
}
# Defaults that are unset, though the model needs them.
_UNSET = {
    "audio_vocab_size": 64,
    "deepstack_layer_map": [[0, 0]],
    "downsample_rate": "1/2",
    "prediction_length": 4,
    "vocabulary_map": {"<image>": 1},
}
# Other fields are computed from these, and their defaults give layers without width.
_GIVEN = {"lw_detr": {"projector_scale_factors": [1.0]}}
_UNDECLARED = {"qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 96}, "": {"rope_theta": 1e4}}


def quiet() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # Writing the docstrings is most of the time that importing a model takes.
    transformers.utils.auto_docstring = lambda documented=None, **_: documented or (lambda each: each)
    transformers.utils.replace_return_docstrings = transformers.utils.auto_docstring


def model_classes(packages: Sequence[str] = ()) -> Iterator[list[type[PreTrainedModel]]]:
    """The public classes of each modeling file."""
    for package in packages or [each.name for each in pkgutil.iter_modules(transformers.models.__path__)]:
        for file in pkgutil.iter_modules([f"{transformers.models.__path__[0]}/{package}"]):
            if not file.name.startswith("modeling_") or package == "auto":
                continue
            try:
                module = importlib.import_module(f"transformers.models.{package}.{file.name}")
            except ImportError:
                continue
            found = [getattr(module, name, None) for name in sorted(getattr(module, "__all__", ()))]
            yield [each for each in found if _is_model(each)]


def _is_model(found: object) -> bool:
    is_subclass = isinstance(found, type) and issubclass(found, PreTrainedModel)
    return is_subclass and found.config_class is not None and "pretrainedmodel" not in found.__name__.lower()


def sub_configs(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def default_configs(config_class: type[PreTrainedConfig]) -> Iterator[PreTrainedConfig]:
    """The default with every optional part, the default, and repairs for defaults that build no model."""
    parts = {key: AutoConfig.for_model(kind).to_dict() for key, kind in _PAIRS.get(config_class.model_type, {}).items()}
    if "backbone_config" in config_class.sub_configs and _needs_timm(config_class):
        parts = {"backbone_config": transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])}
    parts |= _GIVEN.get(config_class.model_type, {})
    try:
        plain = config_class(**parts)
    except Exception:
        return
    unset = {key: each for key, each in config_class.sub_configs.items() if getattr(plain, key, None) is None}
    with contextlib.suppress(Exception):
        if optional := {key: each() for key, each in unset.items() if each is not AutoConfig}:
            yield config_class(**parts, **optional)
    yield plain
    with contextlib.suppress(Exception):
        yield _repaired(copy.deepcopy(plain))


def _needs_timm(config_class: type[PreTrainedConfig]) -> bool:
    try:
        return config_class().backbone_config.model_type.startswith("timm")
    except Exception:
        return True


def _repaired(config: PreTrainedConfig) -> PreTrainedConfig:
    fields = vars(config)
    heads, width = fields.get("num_attention_heads"), fields.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads:
        config.hidden_size = width - width % heads
        usual = {"head_dim": width // heads, "num_key_value_heads": heads, "pad_token_id": 0, "vocab_size": 1009}
        usual |= {"moe_intermediate_size": 96, "intermediate_size": 192, "num_experts_per_tok": 2}
        usual |= dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], 8) | {"n_shared_experts": 1}
        fields.update({key: value for key, value in usual.items() if key in fields and fields[key] is None})
    if isinstance(fields.get("pad_token_id"), int) and fields["pad_token_id"] >= (fields.get("vocab_size") or 1e9):
        config.pad_token_id = 0
    fields.update({key: list(value) for key, value in fields.items() if isinstance(value, tuple)})
    fields.update({key: value for key, value in _UNSET.items() if key in fields and fields[key] is None})
    fields.update(_UNDECLARED.get(config.model_type, {}))
    for key, kinds in (("layer_types", ["conv", "full_attention"]), ("mlp_layer_types", ["dense", "sparse"])):
        if key in fields and fields[key] is None and type(count := fields.get("num_hidden_layers")) is int:
            fields[key] = (kinds * count)[:count]
    for key, each in sub_configs(config).items():
        # timm is not installed. Any model may stand in, since a config's own choice of type is followed later.
        fields[key] = _repaired(transformers.SiglipVisionConfig() if "model_args" in vars(each) else each)
    return config


def with_few_layers(config: PreTrainedConfig, most: int) -> PreTrainedConfig:
    """Changes `config`. Lists with an entry for each layer are cut with it."""
    fields = vars(config)
    for key, count in list(fields.items()):
        if LAYER_FIELD.fullmatch(key) and type(count) is int and count > most:
            fields[key] = most
            fields.update({k: v[:most] for k, v in fields.items() if isinstance(v, list | tuple) and len(v) == count})
    for each in sub_configs(config).values():
        with_few_layers(each, most)
    return config


def on_meta(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel | None:
    try:
        with torch.device("meta"):
            return model_class(copy.deepcopy(config))
    except Exception:
        return None
