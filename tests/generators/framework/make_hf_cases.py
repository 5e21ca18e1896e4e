"""hf-* cases: transformers' Trainer, or accelerate's save_state, over DeepSpeed. Started by run_cases.py."""

import os

import old_release_shims
import torch
from live_truth import live_state, load_spec, write_case

VOCAB = 61


def build_model(spec):
    import transformers as tf

    ids = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    decoder = dict(
        ids,
        hidden_size=16,
        intermediate_size=19,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=32,
    )
    auto, config_class, sizes = {
        "llama": (tf.AutoModelForCausalLM, "LlamaConfig", decoder),
        "qwen2": (tf.AutoModelForCausalLM, "Qwen2Config", decoder),
        "mixtral": (
            tf.AutoModelForCausalLM,
            "MixtralConfig",
            dict(decoder, intermediate_size=7, num_local_experts=3, num_experts_per_tok=3),
        ),
        "gpt2": (
            tf.AutoModelForCausalLM,
            "GPT2Config",
            dict(ids, n_embd=14, n_inner=23, n_layer=2, n_head=2, n_positions=13),
        ),
        "t5": (
            tf.AutoModelForSeq2SeqLM,
            "T5Config",
            {
                "vocab_size": VOCAB,
                "d_model": 10,
                "d_kv": 5,
                "d_ff": 13,
                "num_layers": 1,
                "num_heads": 2,
                "decoder_start_token_id": 0,
            },
        ),
        "bert": (
            tf.AutoModelForMaskedLM,
            "BertConfig",
            {
                "vocab_size": VOCAB,
                "hidden_size": 14,
                "intermediate_size": 19,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "max_position_embeddings": 13,
            },
        ),
    }[spec["architecture"]]
    torch.manual_seed(spec["seed"])
    config = getattr(tf, config_class)(**{**sizes, **spec.get("model", {})})
    model = auto.from_config(config, attn_implementation="eager", **spec.get("from_config", {}))
    if "lora" in spec:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **spec["lora"]))
    return model


def dataset(seed):
    rows = torch.randint(3, VOCAB, (96, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def deepspeed_config(spec):
    zero = {"stage": spec["stage"], "reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "overlap_comm": False}
    if spec["stage"] == 3:
        zero.update(
            stage3_param_persistence_threshold=20,
            stage3_prefetch_bucket_size=500,
            stage3_gather_16bit_weights_on_model_save=False,
        )
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {**zero, **spec.get("zero", {})},
        spec["precision"]: {"enabled": True},
    }
    if spec["precision"] == "fp16":
        config["fp16"]["initial_scale_power"] = 8
    return config


def with_trainer(spec):
    import transformers as tf

    every = spec.get("save_steps", 2)
    args = tf.TrainingArguments(
        output_dir="ckpt",
        max_steps=2 * every,
        save_steps=every,
        logging_steps=1,
        learning_rate=1e-2,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        seed=spec["seed"],
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed=deepspeed_config(spec),
        **{spec["precision"]: True},
        **spec.get("arguments", {}),
    )
    model = build_model(spec)  # after the arguments, so that stage 3 builds it under zero.Init
    wanted = spec.get("expected_step", 2 * every)
    truth = []

    class TakeTruth(tf.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == wanted and not truth:
                engine = trainer.model_wrapped
                truth.extend([live_state(model, engine), engine.global_steps])

    trainer = tf.Trainer(model=model, args=args, train_dataset=dataset(spec["seed"]), callbacks=[TakeTruth()])
    trainer.train()
    return truth


def with_accelerate(spec):
    import accelerate

    config = dict(deepspeed_config(spec), gradient_accumulation_steps=1, gradient_clipping=1.0)
    accelerator = accelerate.Accelerator(
        deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config),
        kwargs_handlers=[accelerate.InitProcessGroupKwargs(backend="gloo")],
    )
    model = build_model(spec)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    loader = torch.utils.data.DataLoader(dataset(spec["seed"]), batch_size=2)
    engine, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for _, batch in zip(range(3), loader, strict=False):
        accelerator.backward(engine(**batch).loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    accelerator.save_state("ckpt")
    return live_state(model, engine), engine.global_steps


def allow_cpu():
    """Trainer and accelerate start DeepSpeed on several ranks, or in bf16, only where they see a GPU."""
    import accelerate
    import transformers.training_args

    accelerate.PartialState._prepare_backend = lambda *a, **k: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def main():
    spec = load_spec()
    os.environ["HF_HUB_OFFLINE"] = "1"
    deepspeed = old_release_shims.start_deepspeed()
    if spec["device"] == "cpu":
        allow_cpu()
    (tensors, other, frozen), steps = (with_accelerate if spec.get("save_state") else with_trainer)(spec)

    import accelerate
    import transformers

    framework = f"transformers {transformers.__version__}, accelerate {accelerate.__version__}"
    facts = {}
    if "lora" in spec:
        import peft

        # Trainer saves a PEFT model with exclude_frozen_parameters, so the base weights are in no file.
        framework += f", peft {peft.__version__}"
        facts["not_saved_keys"] = frozen
        tensors = {k: v for k, v in tensors.items() if k not in frozen}
    write_case(
        spec,
        tensors,
        deepspeed=deepspeed.__version__,
        framework=framework,
        global_steps=steps,
        non_tensor_keys=other,
        **facts,
    )


if __name__ == "__main__":
    main()
