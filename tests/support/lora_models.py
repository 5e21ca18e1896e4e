"""Tiny models with random LoRA adapters."""

import copy
import warnings

import peft
import torch
import transformers

TOKENS = torch.tensor([[3, 9, 22, 5, 14, 1, 7]])
SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def built(model_type, auto=transformers.AutoModelForCausalLM, sizes=SIZES, **settings):
    """With biases that are not zero, so that a lost one shows."""
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **{**sizes, **settings})).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=float("norm" in name.lower() or "ln_" in name), std=0.2)
    return model


def llama(**settings):
    return built("llama", **{"tie_word_embeddings": False, **settings})


def gpt2(**settings):
    return built("gpt2", sizes={key: SIZES[key] for key in SIZES if "key_value" not in key}, **settings)


def adapted(model, name="default", tokens=None, **settings):
    """Alpha is unlike the rank, so that a forgotten scale shows."""
    model = copy.deepcopy(model)
    if tokens is not None:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], **settings})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return randomized(peft.get_peft_model(model, config, adapter_name=name))


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape) * 0.2)
    return model.eval()


def saved(model, folder):
    """As PEFT would leave it if the model had been loaded from `folder`."""
    model.save_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def save_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(folder)
    return folder


def logits_of(model, inputs=TOKENS):
    with torch.no_grad():
        return model(inputs).logits.float()
