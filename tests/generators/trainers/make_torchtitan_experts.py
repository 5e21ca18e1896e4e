"""torchtitan's Qwen3-MoE and DeepSeek-V3: `python make_torchtitan_experts.py [CASE...]`.

Needs what make_torchtitan_cases.py needs, and makes the cases of the release that is installed. torchtitan's own code
spreads each model over the four CPU ranks of each of two pipeline stages. Each stage runs the whole forward pass, and
saves only its own layers. The weights alone are saved, as at a run's last step.

In 0.2.2, its CPU version of one Triton kernel is used. In 0.4, torch's attention and a loop over the experts, in fp32,
take the place of two GPU kernels. Its FSDP needs a newer torch than 2.13 unless the parameters are DTensors, so they
are made that after the forward pass, by the model's own layouts.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import forked
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from make_torchtitan_cases import IS_NEW, plain_attention
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend
from torchtitan.models import deepseek_v3, qwen3

HIDDEN, INNER, EXPERT_INNER, HEADS, GROUPS, HEAD_SIZE, VOCABULARY, THETA, LENGTH = 16, 28, 6, 4, 2, 6, 22, 500, 8
EXPERTS, CHOSEN, SHARED, EXPERT_GROUPS, CHOSEN_GROUPS, ROUTE_SCALE, MSCALE = 8, 3, 2, 4, 2, 2.5, 0.7
STAGES = 2
LATENT = {"kv_lora_rank": 14, "qk_nope_head_dim": 4, "qk_rope_head_dim": 6, "v_head_dim": 5}


@dataclass
class Case:
    family: str
    tp: int
    ep: int
    etp: int = 1
    q_lora_rank: int = 0
    ranks: int = 8


CASES = {
    "torchtitan-qwen3-moe": Case("qwen3_moe", tp=2, ep=2, etp=2),
    "torchtitan-deepseek": Case("deepseek_v3", tp=2, ep=2, q_lora_rank=9),
    "torchtitan0.4-qwen3-moe": Case("qwen3_moe", tp=2, ep=4),
    "torchtitan0.4-deepseek": Case("deepseek_v3", tp=2, ep=2),
}


def randomised(model, case):
    """As in a stock run, only DeepSeek's routers have a bias that is not zero."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if "expert_bias" not in name or case.family == "deepseek_v3":
            value.copy_(0.3 * torch.randn(value.shape) + ("norm" in name))
    return model


def spread_by_0_2(case, tokens):
    """The model on its ranks, and its logits."""
    from torchtitan.config import JobConfig
    from torchtitan.distributed import ParallelDims, parallel_dims
    from torchtitan.models.moe import MoEArgs, utils

    parallel_dims.device_type = "cpu"
    utils.generate_permute_indices = partial(utils.generate_permute_indices, use_cpu=True)
    count = torch.histc
    torch.histc = lambda values, **bins: count(values.float(), **bins).long()  # the CPU's takes no integers
    job = JobConfig()
    job.training.seq_len, job.training.mixed_precision_param = LENGTH, "float32"
    job.activation_checkpoint.mode, job.parallelism.disable_loss_parallel = "none", True
    sizes = {"dim": HIDDEN, "n_layers": 2, "n_heads": HEADS, "vocab_size": VOCABULARY, "rope_theta": THETA}
    sizes |= {"moe_inter_dim": EXPERT_INNER}
    routing = partial(MoEArgs, EXPERTS, top_k=CHOSEN, route_norm=True, score_before_experts=False, use_grouped_mm=False)
    if case.family == "qwen3_moe":
        spec, experts = qwen3.get_train_spec(), routing(0, "softmax")
        args = qwen3.Qwen3ModelArgs(**sizes, n_kv_heads=GROUPS, head_dim=HEAD_SIZE, moe_enabled=True, moe_args=experts)
    else:
        groups = {"num_expert_groups": EXPERT_GROUPS, "num_limited_groups": CHOSEN_GROUPS}
        spec, experts = deepseek_v3.get_train_spec(), routing(SHARED, "sigmoid", route_scale=ROUTE_SCALE, **groups)
        sizes |= {"inter_dim": INNER, "q_lora_rank": case.q_lora_rank}
        args = deepseek_v3.DeepSeekV3ModelArgs(**sizes, **LATENT, moe_args=experts)
    args.update_from_config(job)
    dims = ParallelDims(1, -1, cp=1, tp=case.tp, pp=STAGES, ep=case.ep, etp=case.etp, world_size=case.ranks)
    model = randomised(spec.model_cls(args), case)
    for layer in model.layers.values():
        layer.attention.inner_attention.sdpa_backends = [SDPBackend.MATH]  # the CPU's other one takes no DTensors
    spec.parallelize_fn(model, dims, job)
    with torch.no_grad(), implicit_replication():
        return model, model(tokens)


def config_of_0_4(case):
    """A stock model's, with other sizes."""
    from torchtitan.models import common
    from torchtitan.models.common import activation, decoder_sharding

    sizes = {"n_layers": 2, "dim": HIDDEN, "n_heads": HEADS, "moe_hidden_dim": EXPERT_INNER, "num_experts": EXPERTS}
    sizes |= {"attn_backend": "varlen", "enable_sp": True, "enable_ep": True}
    rope = {"dim": HEAD_SIZE, "max_context_length": LENGTH, "theta": THETA}
    if case.family == "qwen3_moe":
        kind = qwen3.Qwen3Model
        layers = qwen3.flavors._build_qwen3_moe_layers(
            **sizes, n_kv_heads=GROUPS, head_dim=HEAD_SIZE, top_k=CHOSEN, rope=common.CosSinRoPE.Config(**rope)
        )
    else:
        kind = deepseek_v3.DeepSeekV3Model
        layers = deepseek_v3.flavors._build_dsv3_layers(
            **sizes,
            **LATENT,
            n_dense_layers=1,
            q_lora_rank=case.q_lora_rank,
            mscale=MSCALE,
            dense_hidden_dim=INNER,
            num_shared_experts=SHARED,
            router_top_k=CHOSEN,
            router_score_func=activation.Sigmoid.Config(),
            router_num_expert_groups=EXPERT_GROUPS,
            router_num_limited_groups=CHOSEN_GROUPS,
            router_route_scale=ROUTE_SCALE,
            router_route_norm=True,
            rope=common.ComplexRoPE.Config(**rope, scaling="yarn", rope_factor=40.0),
        )
    by_token = decoder_sharding.token_embedding_sharding_config(enable_sp=True)
    before_head = decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=True)
    by_logit = decoder_sharding.lm_head_sharding_config()
    return kind.Config(
        max_context_length=LENGTH,
        dim=HIDDEN,
        vocab_size=VOCABULARY,
        tok_embeddings=common.Embedding.Config(
            num_embeddings=VOCABULARY, embedding_dim=HIDDEN, sharding_config=by_token
        ),
        norm=common.RMSNorm.Config(normalized_shape=HIDDEN, eps=1e-6, sharding_config=before_head),
        lm_head=common.Linear.Config(in_features=HIDDEN, out_features=VOCABULARY, sharding_config=by_logit),
        layers=layers,
    )


def grouped_product(rows, matrices, offs):
    parts = rows.tensor_split(offs.tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, [*matrices, matrices[0]], strict=True)])


def exchange(received, sent, group):
    """gloo's `all_to_all` takes only parts of one size."""
    sizes = [len(each) for each in received]
    whole = torch.cat(list(received))
    dist.all_to_all_single(whole, torch.cat(list(sent)), sizes, [len(each) for each in sent], group)
    for part, values in zip(received, whole.split(sizes), strict=True):
        part.copy_(values)


def make_dtensors(module, context):
    from torchtitan.distributed import fsdp, spmd_types

    for name, value in list(module.named_parameters(recurse=False)):
        axes = spmd_types._per_axis_types(module._sharding_config.state_shardings[name])
        dims = {axis.value: each.dim for axis, each in axes.items() if hasattr(each, "dim")}
        mesh, _ = (fsdp.resolve_sparse_fsdp_mesh if "ep" in dims else fsdp.resolve_fsdp_mesh)(context)
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh.mesh_dim_names]
        module.register_parameter(name, torch.nn.Parameter(DTensor.from_local(value.data, mesh, placements)))


def spread_by_0_4(case, tokens):
    from torchtitan.config import ParallelismConfig, TrainingConfig
    from torchtitan.distributed import fsdp, parallelism_context

    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **known: policy(**known)  # newer than torch 2.13
    parallelism_context.device_type = "cpu"
    dist.all_to_all, torch._grouped_mm, torch.Tensor.bfloat16 = exchange, grouped_product, lambda tensor: tensor
    context = parallelism_context.ParallelismContext(1, -1, 1, case.tp, STAGES, case.ep, case.ranks, True)
    context.build_mesh()
    with context.activate_spmd():
        model = randomised(config_of_0_4(case).build(), case)
    for layer in model.layers.values():
        kernel = layer.attention.inner_attention
        getattr(kernel, "inner_attention", kernel).forward = plain_attention
    with context.activate_spmd(), torch.no_grad():
        model.eval()._parallelize(context)
        own = torch.stack([model(each, torch.arange(LENGTH)) for each in tokens])
        for module in model.modules():
            make_dtensors(module, context)
        model._apply_fsdp(parallelism_context=context, training=TrainingConfig(), parallelism=ParallelismConfig())
    parts = [torch.empty_like(own) for _ in range(case.ranks)]
    dist.all_gather(parts, own)
    return model, torch.cat(parts[: case.tp], dim=-1)  # each rank of a tensor-parallel group has some tokens' logits


def hub_config(case):
    config = {"model_type": case.family, "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER}
    config |= {"moe_intermediate_size": EXPERT_INNER, "num_hidden_layers": 2, "num_attention_heads": HEADS}
    config |= {"num_experts_per_tok": CHOSEN, "norm_topk_prob": True, "rope_theta": THETA, "rms_norm_eps": 1e-6}
    if case.family == "qwen3_moe":
        own = {"num_experts": EXPERTS, "num_key_value_heads": GROUPS, "head_dim": HEAD_SIZE}
        return config | own | {"architectures": ["Qwen3MoeForCausalLM"]}
    config |= {"architectures": ["DeepseekV3ForCausalLM"], "num_key_value_heads": HEADS, "first_k_dense_replace": 1}
    config |= {"n_routed_experts": EXPERTS, "n_shared_experts": SHARED, "routed_scaling_factor": ROUTE_SCALE}
    config |= {"n_group": EXPERT_GROUPS, "topk_group": CHOSEN_GROUPS, "q_lora_rank": case.q_lora_rank or None, **LATENT}
    if not IS_NEW:
        return config | {"rms_norm_eps": 1e-5}
    yarn = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": MSCALE, "mscale_all_dim": MSCALE}
    return config | {"rope_scaling": yarn, "max_position_embeddings": 40 * 4096}


def rank_main(case):
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    model, logits = (spread_by_0_4 if IS_NEW else spread_by_0_2)(case, tokens)
    state = model.state_dict()
    is_first = dist.get_rank() < case.ranks // STAGES
    own = {name: each for name, each in state.items() if name.startswith(("tok_", "layers.0.")) == is_first}
    dcp.save(own, checkpoint_id="ckpt/step-2")
    truth = {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in state.items()}
    if dist.get_rank() == 0:
        save_file(truth, "expected.safetensors")
        save_file({"tokens": tokens, "logits": logits.contiguous().clone()}, "logits.safetensors")
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(hub_config(case), indent=2))


if __name__ == "__main__":
    forked.make({name: case for name, case in CASES.items() if name.startswith("torchtitan0.4") == IS_NEW}, rank_main)
