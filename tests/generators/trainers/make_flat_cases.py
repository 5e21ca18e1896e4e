"""Other programs' decoders under names like torchtitan's: `python make_flat_cases.py [CASE...]`.

Needs `pip install --no-deps torchtune==0.6.1 omegaconf antlr4-python3-runtime torchdata pillow llama-models==0.3.0
fairscale mistral_inference==1.6.0 simple_parsing docstring_parser torchtitan==0.1.0`. The logits are those of each
program's own model. In Mistral's, torch's attention takes the place of xformers', with the same window.
"""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import forked
import torch
import torch._inductor.lowering
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

warnings.simplefilter("ignore")
forked.stand_in_for("torchao", "datasets", "tiktoken", "kagglehub", "torchvision", "xformers", "triton", "wandb")
forked.stand_in_for("torch.utils.tensorboard", "mistral_common", "blobfile")

HIDDEN, INNER, HEADS, GROUPS, VOCABULARY, THETA, EPSILON, WINDOW = 24, 10, 4, 2, 23, 50000.0, 1e-4, 5
TOKENS = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))
PARAMS = {"dim": HIDDEN, "n_layers": 2, "n_heads": HEADS, "n_kv_heads": GROUPS, "vocab_size": VOCABULARY}
PARAMS |= {"norm_eps": EPSILON, "rope_theta": THETA}
NARROW = {"multiple_of": 1, "ffn_dim_multiplier": 0.16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


@dataclass
class Case:
    save: object
    """Saves a model under `ckpt`, and returns its logits."""
    family: str
    settings: dict
    ranks: int = 1


def randomised(model):
    torch.manual_seed(0)
    for name, value in model.named_parameters():
        value.data.copy_(0.3 * torch.randn(value.shape) + ("norm" in name))
    return model


def sharded(model, layers):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*layers, model):
        fully_shard(part, mesh=mesh)
    return model


def torchtune(family):
    from torchtune.models import llama3_1, mistral, qwen2
    from torchtune.training import DistributedCheckpointer

    build = {"llama": llama3_1.llama3_1, "mistral": mistral.mistral, "qwen2": qwen2.qwen2}[family]
    sizes = {"vocab_size": VOCABULARY, "num_layers": 2, "num_heads": HEADS, "num_kv_heads": GROUPS, "embed_dim": HIDDEN}
    sizes |= {"intermediate_dim": INNER, "max_seq_len": 16, "norm_eps": EPSILON, "rope_base": THETA}
    model = randomised(build(**sizes, **({"tie_word_embeddings": True} if family == "qwen2" else {})))
    logits = model(TOKENS)
    state = {"model": sharded(model, model.layers).state_dict(), "epochs_run": 1, "seed": 0, "total_epochs": 2}
    DistributedCheckpointer("ckpt", "ckpt").save_checkpoint(state, epoch=0)
    return logits


def meta():
    from fairscale.nn.model_parallel import initialize_model_parallel
    from llama_models.llama3.args import ModelArgs
    from llama_models.llama3.model import Transformer

    initialize_model_parallel(1)
    params = PARAMS | NARROW | {"use_scaled_rope": True}
    model = randomised(Transformer(ModelArgs(**params)))
    torch.save(model.state_dict(), "ckpt/consolidated.00.pth")
    Path("ckpt/params.json").write_text(json.dumps(params))
    return model(TOKENS, 0)


def windowed_attention(window, *inputs):
    queries, keys, values = (each.transpose(1, 2) for each in inputs[:3])
    seen = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril().triu(1 - window)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, seen).transpose(1, 2).contiguous()


def mistral():
    from mistral_inference import transformer, transformer_layers

    params = PARAMS | {"head_dim": 8, "hidden_dim": INNER, "sliding_window": WINDOW}
    built = randomised(transformer.Transformer(transformer.TransformerArgs(**params)))
    save_file(built.state_dict(), "ckpt/consolidated.safetensors")
    Path("ckpt/params.json").write_text(json.dumps(params))
    model = transformer.Transformer.from_folder("ckpt", device="cpu")
    transformer_layers.memory_efficient_attention = partial(windowed_attention, model.args.sliding_window)
    return torch.stack([model(each, [len(each)]) for each in TOKENS])


def torchtitan():
    """Its Llama has RoPE's table among the weights."""
    from torchtitan.components.checkpoint import ModelWrapper
    from torchtitan.models import llama3

    model = randomised(llama3.Transformer(llama3.TransformerModelArgs(**PARAMS, **NARROW, max_seq_len=16)))
    logits = model(TOKENS)
    dcp.save({"model": ModelWrapper(sharded(model, model.layers.values()))}, checkpoint_id="ckpt/step-2")
    return logits


CASES = {
    "torchtune-llama": Case(partial(torchtune, "llama"), "llama", {"rope_scaling": LLAMA3}, 2),
    "torchtune-mistral": Case(partial(torchtune, "mistral"), "mistral", {"sliding_window": None}),
    "torchtune-qwen2": Case(partial(torchtune, "qwen2"), "qwen2", {"tie_word_embeddings": True}),
    "meta-llama": Case(meta, "llama", {"rope_scaling": LLAMA3}),
    "meta-mistral": Case(mistral, "mistral", {"head_dim": 8, "sliding_window": WINDOW}),
    "torchtitan0.1-llama": Case(torchtitan, "llama", {}, 2),
}


def rank_main(case):
    Path("ckpt").mkdir(exist_ok=True)
    logits = case.save()
    config = {"model_type": case.family, "architectures": [f"{case.family.capitalize()}ForCausalLM"]}
    config |= {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 2}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "max_position_embeddings": 131072}
    config |= {"rope_theta": THETA, "rms_norm_eps": EPSILON, "tie_word_embeddings": False}
    if dist.get_rank() == 0:
        save_file({"tokens": TOKENS, "logits": logits.detach().contiguous().clone()}, "logits.safetensors")
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(config | case.settings, indent=2))


if __name__ == "__main__":
    forked.make(CASES, rank_main)
