"""What real DeepSpeed, Trainer and Lightning ranks do with a re-partitioned checkpoint."""

import dataclasses
import itertools
import os

import deepspeed
import make_deepspeed_cases as live
import torch

import ckpt_cli


def _engine(name, stage, zero, optimizer=None):
    """The corpus case's own training code, with other weights than it started from."""
    (case,) = (each for each in live.CASES if each.name == name)
    case = dataclasses.replace(case, zero=case.zero | zero)
    case.stage, case.seed = stage, 1
    model, _ = live.build_model(case)
    named = [(n, p) for n, p in model.named_parameters() if p.requires_grad and not live.matches(n, case.left_out)]
    groups = None if hasattr(case.layout, "config") else case.layout.parameter_groups(case.groups(named))
    config = case.ds_config()
    if optimizer:
        del config["optimizer"]
        config["zero_allow_untested_optimizer"] = True
        optimizer = getattr(torch.optim, optimizer[0])(groups, **optimizer[1])
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, optimizer=optimizer, config=config)
    return case, engine


def _train(case, engine, steps):
    """Every rank gets the same batches, so the mean gradient does not depend on the world size."""
    for _ in range(steps):
        generator = torch.Generator().manual_seed(engine.global_steps)
        case.layout.step(engine, (engine.module.batch(generator) for _ in itertools.count()))


def resume(name, stage, zero, folder):
    """Load `folder`, save it again as `native`, and take a step. Returns the masters and moments as loaded."""
    case, engine = _engine(name, stage, zero)
    assert engine.load_checkpoint(folder, load_module_strict=not case.exclude_frozen)[0]
    state = live.live_state(engine, case.layout)
    engine.save_checkpoint("native", exclude_frozen_parameters=case.exclude_frozen)
    _train(case, engine, 1)
    steps = {int(each["step"]) for each in engine.basic_optimizer.state.values()}
    return state.weights, state.moments, steps


def train(name, stage, zero, optimizer, steps, load=None, save=None):
    case, engine = _engine(name, stage, zero, optimizer)
    if load:
        assert engine.load_checkpoint(load)[0]
    _train(case, engine, steps)
    if save:
        engine.save_checkpoint(save)
    return live.live_state(engine, case.layout, with_moments=False).weights


def run_trainers(runs):
    """Several in one process, since importing Trainer takes longer than they do."""
    return [run_trainer(**run) for run in runs]


def run_trainer(stage, output, lora=False, call="trainer.train()", first_row=0, save_steps=2, **settings):
    """Train to step 4. Returns each step's loss and learning rate."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import accelerate
    import peft
    import transformers

    # accelerate starts DeepSpeed on several ranks only where it sees a GPU.
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    zero = {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "sub_group_size": 300}
    zero["stage3_gather_16bit_weights_on_model_save"] = lora  # without it, Trainer 4 cannot save `modules_to_save`
    batch = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps", "gradient_clipping")
    arguments = transformers.TrainingArguments(
        output_dir=output,
        max_steps=4,
        save_steps=save_steps,
        logging_steps=1,
        learning_rate=1e-2,
        weight_decay=0.1,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_backend="gloo",
        optim="adamw_torch",
        deepspeed={**dict.fromkeys(batch, "auto"), "zero_optimization": zero},
        **settings,
    )
    torch.manual_seed(call != "trainer.train()")  # what is trained starts from other values in a run that resumes
    sizes = {"hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=61, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if lora:
        base = torch.Generator().manual_seed(0)  # stage 3 would draw other values
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
            for parameter in model.parameters():
                parameter.normal_(std=0.3, generator=base)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=64, modules_to_save=["model.norm"]))
    rows = torch.randint(3, 61, (96, 9), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in rows[first_row:]]
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
    trainer._get_train_sampler = lambda *_: None  # in order, so that a test knows which rows a step has
    exec(call, {"trainer": trainer, "ckpt_cli": ckpt_cli})
    return {log["step"]: (log["loss"], log["learning_rate"]) for log in trainer.state.log_history if "loss" in log}


def run_lightning(stage, epochs, output, resume_from=None):
    """Train on one batch an epoch, the same on every rank. Returns each step's loss."""
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    strategies = pl.strategies.deepspeed  # it insists on a GPU
    strategies.CUDAAccelerator = pl.accelerators.CPUAccelerator
    strategies._validate_device_index_selection = lambda devices: None
    strategies.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
    losses = {}

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = live.TinyLM(tied=True)

        def training_step(self, batch, index):
            loss = self.model(*self.model.batch(torch.Generator().manual_seed(self.global_step)))
            losses[self.global_step] = loss.item()
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(bool(resume_from))
    strategy = pl.strategies.DeepSpeedStrategy(
        stage=stage,
        process_group_backend="gloo",
        overlap_comm=False,
        allgather_bucket_size=5000,
        reduce_bucket_size=5000,
        logging_batch_size_per_gpu=2,
        cluster_environment=LightningEnvironment(),
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=torch.distributed.get_world_size(),
        strategy=strategy,
        max_epochs=epochs,
        callbacks=[pl.callbacks.ModelCheckpoint(output, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(Task(), torch.utils.data.DataLoader([0]), ckpt_path=resume_from)
    return losses
