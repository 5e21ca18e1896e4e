"""The configs of torchtitan's stock models, for the release that is installed: `python list_torchtitan_flavours.py`.

Needs what make_torchtitan_cases.py needs. The configs have only the sizes that tell the models apart, and the
settings that no shape shows.
"""

import json

import forked
from make_torchtitan_cases import IS_NEW
from torchtitan.models import deepseek_v3, llama3, qwen3

FAMILIES = {"llama": llama3, "qwen3": qwen3, "deepseek_v3": deepseek_v3}


def config_of(family, sizes, heads, theta, epsilon):
    config = dict(zip(("vocab_size", "hidden_size", "num_hidden_layers"), sizes, strict=True))
    return {"model_type": family, **config, "num_attention_heads": heads, "rope_theta": theta, "rms_norm_eps": epsilon}


def with_routing(config, router, scoring):
    config = config | {"num_experts_per_tok": router.top_k, "norm_topk_prob": router.route_norm}
    if config["model_type"] == "qwen3":
        return config | {"model_type": "qwen3_moe"}
    groups = {"n_group": router.num_expert_groups or 1, "topk_group": router.num_limited_groups or 1}
    return config | groups | {"routed_scaling_factor": router.route_scale, "scoring_func": scoring}


def llama3_scaling(own):
    keys = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return {"rope_type": "llama3", "factor": own.scaling_factor, **{key: getattr(own, key) for key in keys}}


def of_0_2(family, module):
    """DeepSeek's is that of a run whose seq_len is at most 4096."""
    for name, args in module.get_train_spec().model_args.items():
        sizes = args.vocab_size, args.dim, args.n_layers
        config = config_of(family, sizes, args.n_heads, args.rope_theta, args.norm_eps)
        if family == "llama":
            config["rope_scaling"] = llama3_scaling(args.rope_scaling_args)
        elif getattr(args, "moe_enabled", True):
            config = with_routing(config, args.moe_args, args.moe_args.score_func)
        yield name, config


def of_0_4(family, module):
    from torchtitan.config import ParallelismConfig

    for name in module.flavors.MODEL_FLAVORS:
        model = module.flavors.build_model_config(name, parallelism=ParallelismConfig())
        layer, sizes = model.layers[-1], (model.vocab_size, model.dim, len(model.layers))
        rope = layer.attention.rope
        config = config_of(family, sizes, layer.attention.n_heads, rope.theta, layer.ffn_norm.eps)
        if rope.scaling == "llama":
            config["rope_scaling"] = llama3_scaling(rope)
        elif rope.scaling == "yarn":
            yarn = {
                "type": "yarn",
                "factor": rope.rope_factor,
                "beta_fast": rope.beta_fast,
                "beta_slow": rope.beta_slow,
            }
            yarn |= dict.fromkeys(("mscale", "mscale_all_dim"), layer.attention.mscale)
            config["rope_scaling"] = yarn | {"original_max_position_embeddings": rope.original_seq_len}
        if router := getattr(layer.feed_forward, "router", None):
            config = with_routing(config, router, router.score_func._owner.__name__.lower())
        yield name, config


if __name__ == "__main__":
    listed = of_0_4 if IS_NEW else of_0_2
    lines = [
        f"{json.dumps(f'{family} {name}')}: {json.dumps(config)}"
        for family, module in FAMILIES.items()
        for name, config in listed(family, module)
    ]
    folder = forked.CASES / "torchtitan-flavours"
    folder.mkdir(exist_ok=True)
    (folder / f"{'0.4' if IS_NEW else '0.2'}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
