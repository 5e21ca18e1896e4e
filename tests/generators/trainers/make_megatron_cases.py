"""Megatron's two formats: `python make_megatron_cases.py [CASE...]`. Needs `pip install --no-deps megatron-core`.

megatron-core's own GPTModel, optimizer and writer run on CPU ranks, with "cuda" mapped to "cpu". The package has no
training loop, so `args` and the dict around the model follow Megatron-LM's `save_checkpoint`. The truth is gathered
from the live model and its optimizer. A case of a Hugging Face family also stores the logits of Megatron's own forward
pass. A case named `mcoreX-*` is made only by release X, and the others by 0.16. 0.12 needs torch 2.5 and numpy 1.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import MagicMock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
warnings.simplefilter("ignore")
import forked
import torch
import torch._dynamo
import torch.distributed as dist

RELEASE = ".".join(importlib.metadata.version("megatron-core").split(".")[:2])
if RELEASE == "0.19":
    import torch._inductor.lowering

    forked.stand_in_for("triton")
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from safetensors.torch import save_file

IS_OLD = RELEASE == "0.12"
HIDDEN, INNER, HEADS, GROUPS, HEAD_SIZE, VOCABULARY, PADDED, THETA = 8, 10, 4, 2, 4, 21, 24, 500


@dataclass
class Case:
    format: str
    tp: int = 1
    pp: int = 1
    dp: int = 1
    virtual: int | None = None
    layers: int = 2
    optimizer: str | None = None
    """"plain", or how the distributed optimizer is saved."""
    family: str | None = None
    """Then the model is fp32, so that logits can be compared closely."""
    is_tied: bool = False
    is_gated: bool = True
    is_singleton: bool = False
    steps: tuple = (1,)
    config: dict = field(default_factory=dict)

    @property
    def ranks(self):
        return self.tp * self.pp * self.dp


def experts(parallel, tensor):
    sizes = {"expert_model_parallel_size": parallel, "expert_tensor_parallel_size": tensor}
    return {"num_moe_experts": 4, "moe_token_dispatcher_type": "alltoall", **sizes}


CASES = {
    "megatron-dist": Case("torch_dist", tp=2, optimizer="plain", steps=(1, 2)),
    "megatron-dist-buckets": Case("torch_dist", dp=2, optimizer="dp_reshardable"),
    "megatron-dist-reshardable": Case("torch_dist", pp=2, optimizer="fully_reshardable"),
    "megatron-dist-experts": Case("torch_dist", dp=2, config=experts(2, 1)),
    "megatron-dist-singleton": Case("torch_dist", tp=2, is_singleton=True, config=experts(2, 1)),
    "megatron-dist-llama": Case("torch_dist", tp=2, family="llama"),
    "megatron-dist-qwen3": Case("torch_dist", family="qwen3", is_tied=True, config={"qk_layernorm": True}),
    "megatron-ranks": Case("torch", tp=2, pp=2, optimizer="plain", steps=(1, 2)),
    "megatron-ranks-buckets": Case("torch", tp=2, dp=2, layers=1, optimizer="dp_reshardable"),
    "megatron-ranks-virtual": Case("torch", tp=2, pp=2, virtual=2, layers=4, is_gated=False, is_tied=True),
    "megatron-ranks-uneven": Case("torch", pp=2, layers=3, config={"num_layers_in_first_pipeline_stage": 1}),
    "megatron-ranks-experts": Case("torch", tp=2, dp=2, layers=1, optimizer="plain", config=experts(2, 2)),
    "megatron-ranks-folded": Case("torch", tp=2, pp=2, config=experts(2, 1)),
    "megatron-ranks-qwen2": Case("torch", tp=2, family="qwen2", config={"add_qkv_bias": True}),
    "megatron-ranks-mistral": Case("torch", family="mistral"),
    "mcore0.12-dist": Case("torch_dist", tp=2, dp=2, optimizer="fully_sharded_model_space"),
    "mcore0.19-dist": Case("torch_dist", tp=2, dp=2, layers=1, optimizer="fully_reshardable"),
    "mcore0.19-dist-experts": Case("torch_dist", dp=2, layers=1, config=experts(2, 1)),
    "mcore0.19-dist-llama": Case("torch_dist", tp=2, family="llama"),
    "mcore0.19-ranks": Case("torch", tp=2, layers=1, optimizer="plain"),
}


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device", "")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.empty:  # padding is saved uninitialised; keep stray memory out of the files
            function = torch.zeros
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    for name in ("synchronize", "Stream", "stream", "current_stream", "default_stream", "empty_cache"):
        setattr(torch.cuda, name, MagicMock())
    type(tensor_parallel.get_cuda_rng_tracker()).fork = MagicMock()
    if RELEASE != "0.21":
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    distrib_optimizer.quantize_param_shard = MagicMock()  # 0.12 wants Transformer Engine even with no fp8 weight
    OnCpu().__enter__()


def is_expert(name):
    return ".local_experts." in name


def slice_number(name, value):
    if is_expert(name):
        return mpu.get_expert_tensor_parallel_rank()
    return mpu.get_tensor_model_parallel_rank() if getattr(value, "tensor_model_parallel", False) else 0


def as_in_transformer_engine(name):
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")


def named_parameters(chunks, case):
    """With the numbers that the live layers and experts have in the whole model."""
    for model in chunks:
        for name, value in model.named_parameters():
            if found := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
                layer, rest = model.decoder.layers[int(found[1])], found[2]
                if expert := re.match(r"(.*local_experts\.)(\d+)(.*)", rest):
                    rest = f"{expert[1]}{layer.mlp.local_expert_indices[int(expert[2])]}{expert[3]}"
                name = f"decoder.layers.{layer.layer_number - 1}.{rest}"
            if case.format == "torch_dist":  # which stores the norms under Transformer Engine's names
                name = as_in_transformer_engine(name)
            yield name, value


def noise(name, value, step):
    """Equal on the ranks that hold copies of one slice, and in both formats."""
    name = as_in_transformer_engine(name)
    name = "embedding.word_embeddings.weight" if getattr(value, "shared_embedding", False) else name
    seed = sum(at * byte for at, byte in enumerate(name.encode(), 1)) + 7919 * slice_number(name, value) + 104729 * step
    return torch.randn(value.shape, generator=torch.Generator().manual_seed(seed))


def master_of(value, optimizer, case):
    """The whole fp32 master of this rank's slice, which a distributed optimizer cuts over data-parallel ranks."""
    if case.optimizer == "plain":
        return value.main_param
    whole = torch.zeros(value.numel())
    for each in getattr(optimizer, "chained_optimizers", [optimizer]):
        if value in each.model_param_group_index_map:
            span, (group, at) = each._get_model_param_range_map(value)["param"], each.model_param_group_index_map[value]
            whole[span.start : span.end] = each.optimizer.param_groups[group]["params"][at]
    dist.all_reduce(whole, group=mpu.get_data_parallel_group())
    return whole.view(value.shape)


def gathered(chunks, optimizer, case):
    pieces = []
    for name, value in named_parameters(chunks, case):
        dim = value.partition_dim if getattr(value, "tensor_model_parallel", False) else None
        if is_expert(name):
            dim = int("linear_fc2" in name)
        own = master_of(value, optimizer, case) if case.optimizer not in (None, "dp_reshardable") else value
        pieces.append((name, slice_number(name, value), dim, own.detach().float().tolist()))
    everyone = [None] * case.ranks
    dist.all_gather_object(everyone, pieces)
    slices, dims, whole = {}, {}, {}
    for name, number, dims[name], value in (piece for each in everyone for piece in each):
        slices.setdefault(name, {})[number] = torch.tensor(value)
    for name, by_number in slices.items():
        parts = [by_number[number] for number in sorted(by_number)]
        if case.is_gated and re.search(r"linear_fc1\.(weight|bias)", name):  # each slice is its gate, then its up
            parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
        whole[name] = parts[0] if dims[name] is None else torch.cat(parts, dims[name])
    return whole


def built(case):
    dtype = torch.float32 if case.family else torch.bfloat16
    config = TransformerConfig(
        num_layers=case.layers,
        hidden_size=HIDDEN,
        ffn_hidden_size=INNER,
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
        kv_channels=HEAD_SIZE,
        tensor_model_parallel_size=case.tp,
        pipeline_model_parallel_size=case.pp,
        virtual_pipeline_model_parallel_size=case.virtual,
        use_cpu_initialization=True,
        bf16=not case.family,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        gated_linear_unit=case.is_gated,
        activation_func=torch.nn.functional.silu if case.is_gated else torch.nn.functional.gelu,
        add_bias_linear=not case.is_gated,
        normalization="RMSNorm",
        **case.config,
    )
    spec = get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    chunks = []
    for stage in range(case.virtual or 1):
        model = GPTModel(
            config,
            spec,
            PADDED,
            8,
            pre_process=mpu.get_pipeline_model_parallel_rank() == 0 and stage == 0,
            post_process=mpu.get_pipeline_model_parallel_rank() == case.pp - 1 and stage == (case.virtual or 1) - 1,
            parallel_output=False,
            share_embeddings_and_output_weights=case.is_tied,
            position_embedding_type="rope" if case.is_gated else "learned_absolute",
            rotary_base=THETA,
            **({"vp_stage": stage} if case.virtual else {}),
        )
        chunks.append(model.to(dtype))
    for name, value in named_parameters(chunks, case):
        value.data.copy_(0.4 * noise(name, value, 0) + ("norm" in name))
    return config, chunks


def arguments(case, config):
    return argparse.Namespace(
        **{name: getattr(config, name) for name in ("num_layers", "hidden_size", "ffn_hidden_size", "kv_channels")},
        **{
            name: getattr(config, name) for name in ("num_attention_heads", "num_query_groups", "normalization", "bf16")
        },
        **{name: value for name, value in vars(config).items() if name.endswith("_parallel_size")},
        group_query_attention=True,
        num_experts=config.num_moe_experts,
        swiglu=case.is_gated,
        norm_epsilon=config.layernorm_epsilon,
        position_embedding_type="rope" if case.is_gated else "learned_absolute",
        rotary_base=THETA,
        rotary_percent=1.0,
        padded_vocab_size=PADDED,
        make_vocab_size_divisible_by=4,
        untie_embeddings_and_output_weights=not case.is_tied,
        use_distributed_optimizer=case.optimizer not in (None, "plain"),
        params_dtype=config.params_dtype,
        ckpt_format=case.format,
        rank=dist.get_rank(),
        world_size=case.ranks,
    )


def save(case, config, chunks, optimizer, step):
    state = {"args": arguments(case, config), "checkpoint_version": 3.0, "iteration": step}
    keys = [f"model{stage}" for stage in range(len(chunks))] if case.virtual else ["model"]
    if optimizer:
        state["opt_param_scheduler"] = {"max_lr": 0.01, "num_steps": step}
    folder = Path(f"ckpt/iter_{step:07d}")
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    if case.format == "torch_dist" and IS_OLD:
        state["model"] = chunks[0].sharded_state_dict()
        state["optimizer"] = optimizer.sharded_state_dict(state, sharding_type=case.optimizer)
        dist_checkpointing.save(state, str(folder))
    elif case.format == "torch_dist":
        metadata = {"singleton_local_shards": case.is_singleton, "chained_optim_avoid_prefix": True}
        metadata |= {"distrib_optim_sharding_type": case.optimizer} if case.optimizer not in (None, "plain") else {}
        groups = {**metadata, "dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
        state |= {key: model.sharded_state_dict(metadata=groups) for key, model in zip(keys, chunks, strict=True)}
        if optimizer:
            state["optimizer"] = optimizer.sharded_state_dict(state, metadata=groups)
        dist_checkpointing.save(state, str(folder), content_metadata=metadata)
    else:
        state |= {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, chunks, strict=True)}
        if optimizer:
            state["optimizer"] = optimizer.state_dict()
        name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
        name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" if case.pp > 1 else ""
        name += f"_{mpu.get_expert_model_parallel_rank():03d}" if config.expert_model_parallel_size > 1 else ""
        if mpu.get_data_parallel_rank() == 0 or mpu.get_expert_data_parallel_rank() == 0:
            (folder / name).mkdir()
            torch.save(state, folder / name / "model_optim_rng.pt")
        if case.optimizer not in (None, "plain"):
            optimizer.save_parameter_state(str(folder / name / "distrib_optim.pt"))
    if dist.get_rank() == 0:
        Path("ckpt/latest_checkpointed_iteration.txt").write_text(str(step))


def save_logits(case, config, model):
    tokens = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(0))
    hidden = torch.ones(8, 8, dtype=torch.bool).triu(1)[None, None]
    with torch.no_grad():
        logits = model.eval()(tokens, torch.arange(8).expand(2, 8), hidden)[..., :VOCABULARY]
    hub = {
        "model_type": case.family,
        "architectures": [f"{case.family.capitalize()}ForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": case.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
        "head_dim": HEAD_SIZE,
        "rope_theta": THETA,
        "rms_norm_eps": config.layernorm_epsilon,
        "tie_word_embeddings": case.is_tied,
    }
    if dist.get_rank() == 0:
        save_file({"tokens": tokens, "logits": logits.contiguous()}, "logits.safetensors")
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(hub, indent=2))


def rank_main(case):
    without_cuda()
    sizes = {name: size for name, size in case.config.items() if name.endswith("_parallel_size")}
    mpu.initialize_model_parallel(case.tp, case.pp, case.virtual, **sizes)
    config, chunks = built(case)
    optimizer = None
    if case.optimizer:
        is_cut = case.optimizer != "plain"
        buckets = DistributedDataParallelConfig(use_distributed_optimizer=is_cut, grad_reduce_in_fp32=True)
        settings = OptimizerConfig(
            lr=0.01, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0, use_distributed_optimizer=is_cut
        )
        optimizer = get_megatron_optimizer(
            settings, [DistributedDataParallel(config, buckets, each) for each in chunks]
        )
    for step in case.steps:
        if optimizer:
            for name, value in named_parameters(chunks, case):
                value.main_grad.copy_(noise(name, value, step))
            optimizer.step()
        truth = gathered(chunks, optimizer, case)
        if dist.get_rank() == 0:
            save_file(truth, "expected.safetensors" if step == case.steps[-1] else f"expected-{step}.safetensors")
        save(case, config, chunks, optimizer, step)
    if case.family:
        save_logits(case, config, chunks[0])


if __name__ == "__main__":
    prefix = "megatron" if RELEASE == "0.16" else f"mcore{RELEASE}"
    forked.make({name: case for name, case in CASES.items() if name.startswith(prefix)}, rank_main)
