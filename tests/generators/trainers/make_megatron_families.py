"""Megatron's families: `python make_megatron_families.py [CASE...]`. Needs megatron-core 0.21 and einops.

Megatron-LM's own parser makes `args` from each case's flags, and its own code makes the config, the model and the save,
on CPU ranks. The logits are those of its forward pass over all ranks. Each case's `base/config.json` is written here,
from what the flags are meant to say.

Transformer Engine needs a GPU, so three of its layers have stand-ins: the norm, the linear layer with a norm inside,
and the attention kernel for latent attention. Experts are sequential; `torch_dist` saves grouped ones alike.
"""

import dataclasses
import json
import os
import sys
import typing
import warnings
from pathlib import Path

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
warnings.simplefilter("ignore")
import forked
import torch
import torch._dynamo
import torch._inductor.lowering
import torch.distributed as dist
import typing_extensions

# megatron-core 0.21 is written for Python 3.12.
vars(typing).setdefault("override", typing_extensions.override)
warnings.warn = lambda *_, **__: None
forked.stand_in_for("triton")
import triton.backends.nvidia.compiler

triton.backends.nvidia.compiler.CUDAOptions.__dataclass_fields__ = {}
import make_megatron_cases as older
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import (
    MLATransformerConfig,
    mla_qk_norm_config,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.training import arguments
from megatron.training.argument_utils import core_transformer_config_from_args
from safetensors.torch import save_file

forked.CASES = Path(os.environ.get("CASES") or forked.CASES.parent / "families")
VOCABULARY, PADDED, LENGTH = 21, 24, 10
FLAGS = f"""--hidden-size 16 --ffn-hidden-size 20 --num-attention-heads 4 --seq-length {LENGTH} --micro-batch-size 2
    --max-position-embeddings 64 --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope
    --rotary-base 500 --untie-embeddings-and-output-weights --make-vocab-size-divisible-by 4 --transformer-impl local
    --use-cpu-initialization --no-rope-fusion --no-masked-softmax-fusion --no-persist-layer-norm --no-bias-swiglu-fusion
    --no-gradient-accumulation-fusion --no-bias-dropout-fusion --no-bias-gelu-fusion --lr 1e-4 --train-iters 10"""
GROUPED = "--group-query-attention --num-query-groups 2 --kv-channels 8"
SWIGLU = "--swiglu --disable-bias-linear"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 12"
SHARED = "--moe-shared-expert-intermediate-size 24"
LATENT = f"""{SWIGLU} --multi-latent-attention --qk-layernorm --kv-lora-rank 6 --qk-head-dim 6 --qk-pos-emb-head-dim 4
    --v-head-dim 5 --num-experts 8 --moe-ffn-hidden-size 12 {SHARED} --moe-router-score-function sigmoid"""
DELTA_NET = f"""{GROUPED} {SWIGLU} --qk-layernorm --apply-layernorm-1p --attention-output-gate --rotary-percent 0.5
    --experimental-attention-variant gdn --gdn-kernel-backend torch --linear-key-head-dim 6 --linear-value-head-dim 5
    --linear-num-key-heads 2 --linear-num-value-heads 6 --linear-conv-kernel-dim 3"""

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4}
SIZES |= {"rms_norm_eps": 1e-6, "rope_theta": 500.0, "max_position_embeddings": 64, "tie_word_embeddings": False}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1}
HUB_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
HUB_EXPERTS = HUB_GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
HUB_SHARED = HUB_EXPERTS | {"shared_expert_intermediate_size": 24}
HUB_LOCAL = HUB_GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 12}
HUB_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
HUB_LATENT |= {"n_routed_experts": 8, "moe_intermediate_size": 12, "n_shared_experts": 2, "norm_topk_prob": True}
HUB_DELTA_NET = HUB_GROUPED | {"partial_rotary_factor": 0.5, "linear_key_head_dim": 6, "linear_value_head_dim": 5}
HUB_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
HUB_DELTA_NET |= {"full_attention_interval": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@dataclasses.dataclass
class Case:
    model_type: str
    flags: str
    hub: dict
    tp: int = 1
    pp: int = 1
    ep: int = 1
    layers: int = 2
    format: str = "torch_dist"
    pattern: str | None = None
    """Then it is a HybridModel."""

    @property
    def ranks(self):
        return self.tp * self.pp * self.ep


ALL = {"tp": 2, "pp": 2, "ep": 2}
CASES = {
    "qwen3-moe": Case(
        "qwen3_moe", f"{GROUPED} {SWIGLU} {EXPERTS} --qk-layernorm", HUB_EXPERTS | {"norm_topk_prob": True}, **ALL
    ),
    "mixtral": Case("mixtral", f"{GROUPED} {SWIGLU} {EXPERTS}", HUB_LOCAL, **ALL),
    "qwen2-moe": Case(
        "qwen2_moe",
        f"""{GROUPED} {SWIGLU} {EXPERTS} {SHARED} --moe-shared-expert-gate --add-qkv-bias --moe-router-pre-softmax
        --moe-layer-freq 2""",
        HUB_SHARED | {"mlp_only_layers": [1]},
        **ALL,
    ),
    "deepseek-v3": Case(
        "deepseek_v3",
        f"""{LATENT} --q-lora-rank 10 --moe-layer-freq [0,1] --moe-router-topk 4 --moe-router-num-groups 4
        --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias
        --rotary-scaling-factor 4 --original-max-position-embeddings 16 --mscale-all-dim 1 --mtp-num-layers 1""",
        HUB_LATENT
        | {"q_lora_rank": 10, "first_k_dense_replace": 1, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
        | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "num_nextn_predict_layers": 1},
        **ALL,
    ),
    "deepseek-v3-ranks": Case(
        "deepseek_v3",
        f"{LATENT} --moe-router-topk 3 --rope-type rope",
        HUB_LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
        | {"routed_scaling_factor": 1.0},
        tp=2,
        layers=1,
        format="torch",
    ),
    "gpt-oss": Case(
        "gpt_oss",
        f"""{GROUPED} {EXPERTS} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 1.5
        --softmax-type learnable --window-size 3,0 --window-attn-skip-freq 2 --position-embedding-type yarn
        --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 16 --no-yarn-correction-range-round-to-int
        --expert-tensor-parallel-size 1""",
        HUB_LOCAL | {"swiglu_limit": 1.5, "sliding_window": 4, "rope_scaling": YARN | {"truncate": False}},
        **ALL,
    ),
    "qwen3-next": Case(
        "qwen3_next",
        f"{DELTA_NET} --linear-attention-freq 2 {EXPERTS} {SHARED} --moe-shared-expert-gate --mtp-num-layers 1",
        HUB_SHARED | HUB_DELTA_NET,
        **ALL,
    ),
    "qwen3.5-ranks": Case(
        "qwen3_5_text", f"{DELTA_NET} --linear-attention-freq 2", HUB_DELTA_NET, tp=2, format="torch"
    ),
    "qwen3.5-moe-hybrid": Case(
        "qwen3_5_moe_text",
        f"{DELTA_NET} --linear-attention-freq 2 {EXPERTS} {SHARED} --moe-shared-expert-gate",
        HUB_SHARED | HUB_DELTA_NET,
        pattern="GE|*E",
        **ALL,
    ),
    "qwen3.5-yarn": Case(
        "qwen3_5_text",
        f"""{DELTA_NET} --linear-attention-freq 2 --position-embedding-type yarn --rotary-scaling-factor 4
        --yarn-original-max-position-embeddings 16""",
        HUB_DELTA_NET | {"partial_rotary_factor": 1.0, "rope_scaling": YARN},
    ),
    "deepseek-dense": Case(
        "deepseek_v3",
        f"{LATENT.partition('--num-experts')[0]} --q-lora-rank 10 --rope-type rope",
        HUB_LATENT | {"q_lora_rank": 10, "first_k_dense_replace": 1},
        layers=1,
    ),
    "llama3-centred": Case(
        "llama",
        f"{GROUPED} {SWIGLU} --use-rope-scaling --rope-scaling-factor 32 --apply-layernorm-1p --rotary-base 500000",
        HUB_GROUPED
        | {"rope_theta": 5e5}
        | {
            "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
        layers=1,
    ),
    "mistral-window": Case(
        "mistral",
        f"{GROUPED} {SWIGLU} --window-size 2,0 --rotary-seq-len-interpolation-factor 4",
        HUB_GROUPED | {"sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        layers=1,
    ),
    "qwen2-yarn": Case(
        "qwen2",
        f"""{GROUPED} {SWIGLU} --add-qkv-bias --window-size 3,0 --window-attn-skip-freq [0,1] --mscale 2
        --position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 16""",
        HUB_GROUPED
        | {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
        | {"rope_scaling": YARN | {"attention_factor": 1.2772588722239782}},
    ),
}
CLASSES = {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe"}


def normed(hidden, weight, config):
    scale = weight + config.layernorm_zero_centered_gamma
    return torch.nn.functional.rms_norm(hidden, weight.shape, scale, config.layernorm_epsilon)


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.ones(hidden_size))

    def forward(self, hidden):
        return normed(hidden, self.weight, self.config)


class NormLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, **kwargs):
        super().__init__(input_size, *args, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))

    def forward(self, hidden):
        return super().forward(normed(hidden, self.layer_norm_weight, self.config))


class LatentKernel(torch.nn.Module):
    """Its values are narrower than its keys, which megatron-core's own kernel does not allow."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, queries, keys, values, *_, **__):
        by_head = (each.permute(1, 2, 0, 3) for each in (queries, keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=self.scale)
        return attended.permute(2, 0, 1, 3).flatten(2)


class TorchOnCpu:
    """RoPE's cache names its device by a number."""

    def __getattr__(self, name):
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def with_plain_sizes(exchange):
    """Megatron makes lists of its sizes only as it moves them from a GPU."""

    def wrapped(*args, **kwargs):
        return exchange(
            *args, **{key: each.tolist() if hasattr(each, "tolist") else each for key, each in kwargs.items()}
        )

    return wrapped


def parsed(case):
    os.environ |= {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(case.ranks)}
    sizes = f"--tensor-model-parallel-size {case.tp} --pipeline-model-parallel-size {case.pp}"
    sizes += f" --expert-model-parallel-size {case.ep} --ckpt-format {case.format}"
    layers = f"--hybrid-layer-pattern {case.pattern}" if case.pattern else f"--num-layers {case.layers}"
    sys.argv[1:] = f"{FLAGS} {case.flags} {sizes} {layers}".split()
    arguments.get_device_arch_version = lambda: 9
    args = arguments.parse_args()
    args.moe_grouped_gemm = False
    args = arguments.validate_args(args)
    args.padded_vocab_size = PADDED
    return args


def with_own_layers(spec, config, is_linear):
    """`spec` is one of megatron-core's for a layer."""
    parts = dataclasses.replace(spec.submodules)
    if config.multi_latent_attention:
        parts.self_attention.submodules.core_attention = LatentKernel
        if config.q_lora_rank is None:
            parts.self_attention.submodules.q_layernorm = IdentityOp
    if is_linear:
        inner = gated_delta_net.GatedDeltaNetSubmodules(NormLinear, Norm, RowParallelLinear)
        parts.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=inner)
        parts.input_layernorm = IdentityOp
    return dataclasses.replace(spec, submodules=parts)


def hybrid_spec(config):
    def part(is_linear=False, **left_out):
        whole = gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts, False, True, normalization="RMSNorm")
        spec = with_own_layers(whole, config, is_linear)
        return dataclasses.replace(spec, submodules=dataclasses.replace(spec.submodules, **left_out))

    no_mlp = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}
    experts = part(input_layernorm=IdentityOp, self_attention=IdentityOp, self_attn_bda=IdentityFuncOp)
    layers = {"gdn_layer": part(True, **no_mlp), "attention_layer": part(**no_mlp), "moe_layer": experts}
    return ModuleSpec(HybridStack, submodules=HybridStackSubmodules(**layers, final_norm=Norm))


def built(case, args):
    config = core_transformer_config_from_args(args)
    config.deterministic_mode = bool(config.experimental_attention_variant)  # which has torch's own convolution
    common = {
        "vocab_size": PADDED,
        "max_sequence_length": args.max_position_embeddings,
        "pre_process": mpu.is_pipeline_first_stage(),
        "post_process": mpu.is_pipeline_last_stage(),
        "parallel_output": False,
        "seq_len_interpolation_factor": args.rotary_seq_len_interpolation_factor,
        **{name: getattr(args, name) for name in ("position_embedding_type", "rotary_percent", "rotary_base")},
    }
    if case.pattern:
        return HybridModel(config, hybrid_spec(config), hybrid_layer_pattern=args.hybrid_layer_pattern, **common)
    variant, config.experimental_attention_variant = config.experimental_attention_variant, None
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, "RMSNorm")
    config.experimental_attention_variant = variant
    first = mpu.get_pipeline_model_parallel_rank() * len(block.layer_specs)
    block.layer_specs = [
        with_own_layers(each, config, variant and (index + 1) % args.linear_attention_freq)
        for index, each in enumerate(block.layer_specs, first)
    ]
    heads = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, False) if args.mtp_num_layers else None
    scaling = {"rope_scaling": args.use_rope_scaling, "rope_scaling_factor": args.rope_scaling_factor}
    return GPTModel(config, block, mtp_block_spec=heads, **scaling, **common)


def randomise(model):
    """Alike on the ranks that hold copies of a slice."""
    biases = ((name, each) for name, each in model.named_buffers() if name.endswith("expert_bias"))
    for name, value in (*model.named_parameters(), *biases):
        place = [mpu.get_pipeline_model_parallel_rank() * ("embedding" not in name), older.slice_number(name, value)]
        place.append(mpu.get_expert_model_parallel_rank() if older.is_expert(name) else 0)
        seed = sum(at * byte for at, byte in enumerate(f"{name}{place}".encode(), 1))
        noise = 0.3 * torch.randn(value.shape, generator=torch.Generator().manual_seed(seed))
        value.data.copy_(noise + ("norm" in name and not model.config.layernorm_zero_centered_gamma))


def logits_of(model, case, tokens):
    """On the last stage."""
    if not mpu.is_pipeline_first_stage():
        received = [None]
        dist.recv_object_list(received, mpu.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(received[0])
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)[None, None]
    with torch.no_grad():
        output = model.eval()(
            tokens, torch.arange(LENGTH).expand(2, LENGTH), None if model.config.window_size else future
        )
    if not mpu.is_pipeline_last_stage():
        dist.send_object_list([output], mpu.get_pipeline_model_parallel_next_rank())
    return output


def save(case, args, model):
    state, folder = {"args": args, "checkpoint_version": 3.0, "iteration": 1}, Path("ckpt/iter_0000001")
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    if case.format == "torch_dist":
        metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
        group = mpu.get_data_parallel_group(with_context_parallel=True)
        state["model"] = model.sharded_state_dict(metadata={**metadata, "dp_cp_group": group})
        dist_checkpointing.save(state, str(folder), content_metadata=metadata)
    else:
        (own := folder / f"mp_rank_{dist.get_rank():02d}").mkdir()
        torch.save(state | {"model": model.state_dict_for_save_checkpoint()}, own / "model_optim_rng.pt")
    Path("ckpt/latest_checkpointed_iteration.txt").write_text("1")


def rank_main(case):
    older.without_cuda()
    LocalSpecProvider.layer_norm = lambda *_, **__: Norm
    gated_delta_net.common.HAVE_FLA = True
    multi_latent_attention.QuantizedTensor = ()
    dist.all_to_all_single = with_plain_sizes(dist.all_to_all_single)
    torch.cuda.is_current_stream_capturing = lambda: False
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    # As in Megatron Bridge, queries without a low rank get no norm.
    mla_qk_norm_config.QKNormConfigResolver._require_linear = lambda *_: ColumnParallelLinear
    rotary_pos_embedding.torch = TorchOnCpu()
    args = parsed(case)
    sizes = {name: getattr(args, name) for name in ("expert_model_parallel_size", "expert_tensor_parallel_size")}
    mpu.initialize_model_parallel(case.tp, case.pp, **sizes)
    model = built(case, args)
    randomise(model)
    save(case, args, model)
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    further = []
    if model.post_process and args.mtp_num_layers:
        model.mtp.layers[0].final_layernorm.register_forward_hook(lambda *call: further.append(call[2]))
    logits = {"logits": logits_of(model, case, tokens)}
    if further:
        logits["further_logits"] = model.output_layer(further[0])[0].transpose(0, 1).detach()
    if dist.get_rank() == case.ranks - 1:
        logits = {name: each[..., :VOCABULARY].contiguous() for name, each in logits.items()}
        save_file({"tokens": tokens, **logits}, "logits.safetensors")
        title = CLASSES.get(case.model_type) or case.model_type.title().replace("_", "")
        hub = {
            "model_type": case.model_type,
            "architectures": [f"{title}ForCausalLM"],
            "num_hidden_layers": case.layers,
        }
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(hub | SIZES | case.hub, indent=2) + "\n")


if __name__ == "__main__":
    forked.CASES.mkdir(exist_ok=True)
    names = sorted(each.name for each in dataclasses.fields(MLATransformerConfig))
    (forked.CASES / "config-fields.txt").write_text("\n".join(names) + "\n")
    forked.make(CASES, rank_main)
