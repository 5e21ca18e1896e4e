"""LoRA on a tiny GPT-2 with a tied head, trained by real DeepSpeed."""

import deepspeed
import peft
import torch
import transformers

TOKENS = torch.tensor([[3, 9, 7, 5, 1]])


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def train(stage):
    lora = peft.LoraConfig(
        r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True, bias="lora_only"
    )
    model = peft.get_peft_model(gpt2(), lora)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=[p for p in model.parameters() if p.requires_grad], config=config
    )
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    engine.save_checkpoint("ckpt", exclude_frozen_parameters=True)
    if torch.distributed.get_rank() == 0:
        lora.save_pretrained("ckpt")
    engine.eval()
    with torch.no_grad():
        return engine(input_ids=TOKENS).logits
