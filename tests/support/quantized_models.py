"""Small quantized models: those that the libraries wrote, and FP8 ones made by transformers' own operation."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from support import corpus
from support.hub_models import change_config, change_weights, weights

CASES = Path(os.environ.get("CKPT_QUANTIZED_CASES", corpus.CORPUS / "quantized"))
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}


def copy_of(case, folder):
    return shutil.copytree(CASES / case, folder)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def model_of(model_type="llama", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | HEADS | tokens | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def loaded(folder, dtype=torch.float32, **options):
    model_class = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def saved_in_fp8(model, folder):
    model.save_pretrained(folder)
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    tensors = weights(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({name: [tensors[name]]})
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    change_config(folder, quantization_config=BLOCKS)
    return folder


def saved_like_gptq(model, folder):
    """GPTQ's names, shapes and dtypes. Nothing reads its values."""

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (rows, columns), module = tensors.pop(name).shape, name.removesuffix("weight")
            tensors[f"{module}qweight"] = torch.randint(1 << 30, (columns // 8, rows), dtype=torch.int32)
            tensors[f"{module}qzeros"] = torch.zeros(1, rows // 8, dtype=torch.int32)
            tensors[f"{module}scales"] = torch.rand(1, rows).half()
            tensors[f"{module}g_idx"] = torch.zeros(columns, dtype=torch.int32)
        return tensors

    model.save_pretrained(folder)
    change_weights(folder, packed)
    change_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    return folder


def by_formula(tensors, block=128):
    """Each FP8 code times its scale, in float32."""
    plain = {name: each.float() for name, each in tensors.items() if "weight_scale" not in name}
    for name, codes in plain.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
            plain[name] = codes * spread[: len(codes), : codes.shape[1]]
        elif f"{name}_scale" in tensors:
            plain[name] = codes * tensors[f"{name}_scale"]
    return plain


def family_model(model_type, **sizes):
    """With a layer of each kind that the type has, in sizes that blocks of 128 divide."""
    experts = {"num_experts_per_tok": 1, "moe_intermediate_size": 128}
    local = experts | {"num_experts": 2, "shared_expert_intermediate_size": 128}
    routed = experts | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
    routed |= {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    linear = {f"linear_{name}_head_dim": 64 for name in ("key", "value")}
    linear |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    settings = {
        **dict.fromkeys(("olmoe", "qwen2_moe", "qwen3_moe"), local),
        **dict.fromkeys(("deepseek_v2", "deepseek_v3"), routed | latent),
        "glm4_moe": routed,
        "mixtral": experts | {"num_local_experts": 2},
        "qwen3_next": local | linear | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    }
    if model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_vl"):
        torch.manual_seed(0)
        text = SIZES | HEADS | ({} if model_type == "qwen3_vl" else settings["qwen3_next"])
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 128}
        vision |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": [0]}
        config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
        return transformers.AutoModelForImageTextToText.from_config(config)
    return model_of(model_type, **settings.get(model_type, {}) | sizes)
