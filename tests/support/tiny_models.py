"""Models of a dozen types that are small enough to run, with every weight at random."""

import torch
import transformers

_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _LAYERS | _TOKENS | {"max_position_embeddings": 32}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = _TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
_BART = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 2), ("ffn_dim", 24))}
SETTINGS = {
    "LlamaForCausalLM": _DECODER,
    "Qwen2ForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": _DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 3},
    "Gemma2ForCausalLM": _DECODER,
    "Phi3ForCausalLM": _TEXT | {"original_max_position_embeddings": 32},
    "GPT2LMHeadModel": _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "BertForMaskedLM": _TEXT,
    "RobertaForSequenceClassification": _TEXT,
    "T5ForConditionalGeneration": _SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "BartForConditionalGeneration": _SEQ2SEQ | _BART | {"max_position_embeddings": 32},
    "ViTForImageClassification": _LAYERS | {"image_size": 8, "patch_size": 4},
}


def tiny(class_name, like=None, **changes):
    """`like` is the class whose sizes it gets."""
    model_class = getattr(transformers, class_name)
    return shaken(model_class(model_class.config_class(**SETTINGS[like or class_name] | changes)).eval())


@torch.no_grad()
def shaken(model):
    for each in model.parameters():
        each.add_(0.1 * torch.randn_like(each))
    return model


@torch.no_grad()
def logits(model):
    if model.main_input_name == "pixel_values":
        return model(pixel_values=torch.linspace(-1, 1, 192).view(1, 3, 8, 8)).logits
    tokens = torch.tensor([[1, 5, 9, 30, 7, 2]])
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, **more).logits


def loaded(folder):
    """As the class that its config names. It fails if anything is missing, unexpected or of another shape."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_behaves_as(folder, live):
    model = loaded(folder)
    assert type(model) is type(live)
    torch.testing.assert_close(logits(model), logits(live))
    return model
