"""Write a Qwen3-MoE of 1 B parameters as Megatron's `torch_dist` does, with each expert on one of 8 ranks.

The layers and the experts are stacked, and a gated layer is saved as its two halves. Needs torch.
"""

import argparse
import json
import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

RANKS, EXPERTS, HEADS, GROUPS, HEAD_SIZE = 8, 128, 8, 2, 128
FLAGS = {"num_attention_heads": HEADS, "num_query_groups": GROUPS, "kv_channels": HEAD_SIZE, "swiglu": True}
FLAGS |= {"normalization": "RMSNorm", "norm_epsilon": 1e-6, "position_embedding_type": "rope", "rotary_base": 10**6}
FLAGS |= {"moe_router_topk": 8, "moe_router_pre_softmax": False, "expert_model_parallel_size": RANKS}


def chunks(layers: int, hidden: int, inner: int, vocabulary: int):
    """The name, the whole shape, and each chunk's rank, corner and shape."""
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        yield name, (vocabulary, hidden), [(0, (0, 0), (vocabulary, hidden))]
    yield "decoder.final_layernorm.weight", (hidden,), [(0, (0,), (hidden,))]
    shapes = {
        "self_attention.linear_qkv.layer_norm_weight": (hidden,),
        "self_attention.linear_qkv.weight": ((HEADS + 2 * GROUPS) * HEAD_SIZE, hidden),
        "self_attention.q_layernorm.weight": (HEAD_SIZE,),
        "self_attention.k_layernorm.weight": (HEAD_SIZE,),
        "self_attention.linear_proj.weight": (hidden, HEADS * HEAD_SIZE),
        "pre_mlp_layernorm.weight": (hidden,),
        "mlp.router.weight": (EXPERTS, hidden),
    }
    for name, shape in shapes.items():
        own = [(layer % RANKS, (layer, *[0] * len(shape)), (1, *shape)) for layer in range(layers)]
        yield f"decoder.layers.{name}", (layers, *shape), own
    for name, parts, rows, columns in (("fc1", 2, inner, hidden), ("fc2", 1, hidden, inner)):
        own = [
            (expert * RANKS // EXPERTS, (layer, expert, part * rows, 0), (1, 1, rows, columns))
            for layer in range(layers)
            for expert in range(EXPERTS)
            for part in range(parts)
        ]
        yield f"decoder.layers.mlp.experts.experts.linear_{name}.weight", (layers, EXPERTS, parts * rows, columns), own


def write(out: Path, layers: int, hidden: int, inner: int, vocabulary: int) -> None:
    (step := out / "iter_0000001").mkdir(parents=True)
    tensors, places = {}, {}
    for name, whole, own in chunks(layers, hidden, inner, vocabulary):
        tensors[name] = described.TensorStorageMetadata(
            described.TensorProperties(torch.bfloat16), torch.Size(whole), []
        )
        for index, (rank, corner, shape) in enumerate(own):
            with open(path := step / f"__{rank}_0.distcp", "ab") as file:
                start = file.tell()
                torch.save(torch.rand(shape).bfloat16(), file)
                places[described.MetadataIndex(name, corner, index)] = _StorageInfo(
                    path.name, start, file.tell() - start
                )
            tensors[name].chunks.append(described.ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)))
    (step / ".metadata").write_bytes(pickle.dumps(described.Metadata(tensors, storage_data=places)))
    (step / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    torch.save({"args": argparse.Namespace(num_layers=layers, **FLAGS), "iteration": 1}, step / "common.pt")
    (out / "latest_checkpointed_iteration.txt").write_text("1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for flag, default in {"layers": 9, "hidden": 1024, "inner": 256, "vocabulary": 32_000}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    write(**vars(parser.parse_args()))
