"""Writes tests/corpus/quantized: tiny Llamas that bitsandbytes and compressed-tensors quantized and saved on a CPU.

Each case has `model/`, and in `expected.safetensors` its quantized weights as that library dequantizes them.
It needs bitsandbytes and compressed-tensors beside the packages of the tests, as `scripts/check-quantized` has them.
"""

import sys
import tempfile
from pathlib import Path

import bitsandbytes as bnb
import peft
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

TOKENS = torch.arange(24).reshape(2, 12)
FOUR_BIT = {
    "nf4-nested": (torch.bfloat16, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
    "nf4-in-bf16": (torch.bfloat16, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.bfloat16}),
    "fp4": (torch.float16, {"bnb_4bit_quant_type": "fp4"}),
    "fp4-nested": (torch.float32, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}),
}


def llama(dtype, hidden=64, inner=64):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.1, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


def with_bitsandbytes(model, **settings):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**settings)
        return type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")


def bitsandbytes_case(folder, model):
    expected = {}
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            expected[f"{name}.weight"] = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            expected[f"{name}.weight"] = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    model.save_pretrained(folder / "model")
    save_file(expected, folder / "expected.safetensors")


def repacked_case(folder):
    """Inference on some CPUs repacks each weight. Saving undoes that, and leaves the nested scales in bfloat16."""
    dtype, settings = FOUR_BIT["nf4-nested"]
    model = with_bitsandbytes(llama(dtype), load_in_4bit=True, **settings)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit) and module.in_features % 64 == 0:
            weight = module.weight
            weight.data, weight.quant_state = bnb.functional._convert_weight_packed_for_cpu(
                weight.data, weight.quant_state
            )
    model.state_dict()
    bitsandbytes_case(folder, model)


def compressed_tensors_case(folder, model, preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        # llm-compressor's observer would do this: each scale is made of its block's largest magnitude.
        block = scheme.weights.block_structure or (1, module.in_features)
        largest = torch.nn.functional.max_pool2d(module.weight.abs()[None].float(), block, ceil_mode=True)[0]
        module.weight_scale.data.copy_(calculate_qparams(-largest, largest, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "model", max_shard_size="20KB")
    compressor.update_config(folder / "model")
    expected = {
        f"{name}.weight": dequantize(module.weight, module.weight_scale, args=scheme.weights).contiguous()
        for name, module in layers.items()
    }
    save_file(expected, folder / "expected.safetensors")


def qlora_case(folder):
    """`run/` has the whole PeftModel's state dict, `adapter/` only the adapter, and `release/` the 16-bit model."""
    plain = llama(torch.float32)
    plain.save_pretrained(folder / "release")
    settings = FOUR_BIT["nf4-nested"][1] | {"bnb_4bit_compute_dtype": torch.float32}
    model = with_bitsandbytes(plain, load_in_4bit=True, **settings)
    model.save_pretrained(folder / "base")
    model.config.save_pretrained(folder / "run")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.peft_config["default"].base_model_name_or_path = "someone/release"
    model.train()  # for inference, bitsandbytes would repack the weights for a kernel that computes in bfloat16
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2)
    for _ in range(8):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file({"tokens": TOKENS, "logits": model(TOKENS).logits.detach()}, folder / "logits.safetensors")
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    model.peft_config["default"].save_pretrained(folder / "run")
    torch.save(model.state_dict(), folder / "run/pytorch_model.bin")


def main(out):
    for name, (dtype, settings) in FOUR_BIT.items():
        # More than 256 blocks give a weight two nested scales.
        plain = llama(dtype, inner=320 if name == "nf4-nested" else 64)
        bitsandbytes_case(out / name, with_bitsandbytes(plain, load_in_4bit=True, **settings))
    repacked_case(out / "nf4-repacked")
    bitsandbytes_case(out / "int8", with_bitsandbytes(llama(torch.float16), load_in_8bit=True))
    compressed_tensors_case(out / "compressed-channel", llama(torch.bfloat16), "FP8_DYNAMIC")
    compressed_tensors_case(out / "compressed-block", llama(torch.bfloat16, hidden=136, inner=192), "FP8_BLOCK")
    qlora_case(out / "qlora")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
