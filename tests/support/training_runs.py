"""Small real training runs for the tests of restore and resume. Most functions run on each rank of `run_ranks`."""

import os
import shutil
import signal
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, classes=5, dropout=0.0, swapped=False):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        for name in ("b", "a") if swapped else ("a", "b"):
            setattr(self, name, nn.Linear(7, 7))
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(7, classes)
        self.register_buffer("scale", torch.rand(7) + 0.5)

    def forward(self, ids):
        hidden = self.embed(ids)
        hidden = self.drop(self.b(self.a(hidden * self.scale.to(hidden.dtype)).tanh()).tanh())
        return nn.functional.cross_entropy(self.head(hidden).float(), ids % self.head.out_features)


def batch(step):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return torch.randint(13, (4,), generator=torch.Generator().manual_seed(100 * step + rank))


def make_engine(
    stage, seed=0, optimizer="AdamW", scheduler="StepLR", lr=0.05, frozen=False, zero=None, config=None, **net
):
    import deepspeed

    torch.manual_seed(seed)
    model = Net(**net)
    model.a.requires_grad_(not frozen)
    trainable = [each for each in model.parameters() if each.requires_grad]
    basic = getattr(torch.optim, optimizer)(trainable, lr=lr, **({"momentum": 0.9} if optimizer == "SGD" else {}))
    schedulers = {
        "StepLR": lambda: torch.optim.lr_scheduler.StepLR(basic, 1, 0.9),
        "Cosine": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(basic, 10),
        None: lambda: None,
    }
    config = {
        **(config or {}),
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500},
    }
    config["zero_optimization"].update(zero or {})
    if stage == 3:
        config["zero_optimization"].update(stage3_param_persistence_threshold=10, stage3_prefetch_bucket_size=50)
    return deepspeed.initialize(model=model, optimizer=basic, lr_scheduler=schedulers[scheduler](), config=config)[0]


def train(engine, until):
    losses = []
    while engine.global_steps < until:
        loss = engine(batch(engine.global_steps))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def weights_of(engine):
    """Each parameter as the model computes with it, and its master where DeepSpeed gives one."""
    import deepspeed

    weights, masters = {}, {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            weights[name] = parameter.detach().float().tolist()
        master = deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        masters[name] = None if master is None else master.tolist()
    return {"weights": weights, "masters": masters, "scale": engine.module.scale.float().tolist()}


def train_and_save(stage, saves=(2, 4), until=7, settings=None, **save_options):
    engine = make_engine(stage, **settings or {})
    losses, states = [], {}
    for step in saves:
        losses += train(engine, step)
        engine.save_checkpoint("run", client_state={"seen": step}, **save_options)
        states[step] = weights_of(engine)
    return {"losses": losses + train(engine, until), "states": states}


def save_without_frozen(stage):
    return train_and_save(stage, settings={"frozen": True}, exclude_frozen_parameters=True)


def die_in_a_save(stage, tag=None, truncate=True):
    """Step 2 is saved whole. In the save of step 4, rank 1 is killed half-way through its shard."""
    engine = make_engine(stage)
    train(engine, 2)
    engine.save_checkpoint("run", tag=tag and "earlier")
    if tag:
        engine.save_checkpoint("run", tag=tag)
    train(engine, 4)
    real_save = torch.save

    def dying_save(state, path, **options):
        if "optim_states" in str(path) and not truncate:
            torch.distributed.barrier()  # every rank's model file is whole
            os.kill(os.getpid(), signal.SIGKILL)
        real_save(state, path, **options)
        if "optim_states" in str(path) and torch.distributed.get_rank() == 1:
            os.truncate(path, os.path.getsize(path) // 2)
            Path("run/latest").write_text(Path(path).parent.name)  # as rank 0 did by then, in older releases
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = dying_save
    engine.save_checkpoint("run", tag=tag)


def stock_resume(stage, arguments=None, until=7):
    engine = make_engine(stage, seed=1)
    engine.load_checkpoint(**arguments or {"load_dir": "run"})
    start, state = engine.global_steps, weights_of(engine)
    return {"start": start, "state": state, "losses": train(engine, until)}


def resume_by_call(stage, call):
    """Runs the call that `restore` printed, then one step at lr 0."""
    import ckpt_cli

    engine = make_engine(stage, seed=1)
    exec(call, {"engine": engine, "ckpt_cli": ckpt_cli})
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    train(engine, engine.global_steps + 1)
    return weights_of(engine)


def resume_and_step(stage, settings=None, options=None, until=None, broken_rank=None):
    """Resumes a differently seeded engine, then trains on; without `until`, for one step at lr 0."""
    import ckpt_cli

    engine = make_engine(stage, seed=1, **settings or {})
    fresh = weights_of(engine)
    if torch.distributed.get_rank() == broken_rank:
        os.chdir("/")
    try:
        result = ckpt_cli.resume(engine, "run", **options or {})
    except ckpt_cli.CkptError as error:
        return {"error": error.kind, "message": str(error), "untouched": weights_of(engine) == fresh}
    found = {"result": result, "start": engine.global_steps, "fresh": fresh, "lr": engine.get_lr()[0]}
    found["loaded"] = weights_of(engine)
    for group in engine.optimizer.param_groups if until is None else ():
        group["lr"] = 0.0
    found["losses"] = train(engine, until or engine.global_steps + 1)
    return {**found, "stepped": weights_of(engine)}


def pipeline_run(optimizer="AdamW", seed=0, until=4):
    """Two stages, each with layers of its own. Saves at step 2."""
    import deepspeed

    from ckpt_cli import resume

    torch.manual_seed(seed)
    model = deepspeed.pipe.PipelineModule([nn.Linear(3, 3) for _ in range(4)], 2, loss_fn=nn.MSELoss())
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    basic = getattr(torch.optim, optimizer)(model.parameters(), 0.05)
    engine = deepspeed.initialize(model=model, optimizer=basic, config=config)[0]
    level, weights = resume(engine, "run", at_least="no-optimizer").level, {}
    while True:
        weights[engine.global_steps] = [each.tolist() for each in model.parameters()]
        if engine.global_steps == 2 and level is None:
            engine.save_checkpoint("run")
        if engine.global_steps == until:
            return level, weights
        engine.train_batch(iter([(torch.ones(2, 3) * engine.global_steps, torch.zeros(2, 3))]))


def restorer_loop(stage, until, seed=0, moments_folder=None):
    """With `stage` None, plain torch under DistributedDataParallel."""
    from ckpt_cli import Restorer
    from ckpt_cli.core.runs import in_progress

    in_progress.LOOKS_APART_S = 0
    if stage is None:
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(Net(dropout=0.3))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    else:
        model, optimizer = make_engine(stage, seed, dropout=0.3), None
    torch.manual_seed(seed + 10 * torch.distributed.get_rank())
    restorer = Restorer("run", model, optimizer, every=2, args={"stage": stage})
    start, losses = restorer.global_step, []
    while restorer.global_step < until:
        loss = model(batch(restorer.global_step))
        if optimizer is None:
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if moments_folder is not None and restorer.global_step == until - 1:
            return _moments_of_a_save(restorer, moments_folder)
        restorer.step()
    return {"start": start, "losses": losses}


def _moments_of_a_save(restorer, scratch):
    """Keeps a copy of the folder as it is before each rename, which is what a kill there would leave."""
    real_rename, copies = os.replace, []

    def rename(*paths):
        copies.append(shutil.copytree("run", Path(scratch) / str(len(copies))))
        real_rename(*paths)

    os.replace = rename
    restorer.step()
    os.replace = real_rename
    return copies


def restorer_restarts(stage):
    """Four starts of one script, the last two with a new head. Each gives what it loaded, and what was last saved."""
    from ckpt_cli import Restorer

    def state(engine):
        return weights_of(engine), engine.module.seen.tolist(), engine.module.graph.to_dense().tolist()

    found, saved = [], None
    for seed, (classes, until) in enumerate([(5, 2), (5, 4), (3, 2), (3, 2)]):
        engine = make_engine(stage, seed, classes=classes)
        engine.module.register_buffer("seen", torch.zeros(0, dtype=torch.long))
        engine.module.register_buffer("graph", torch.rand(3, 3).tril().to_sparse())
        engine.module.register_buffer("bias", torch.zeros(0))
        restorer = Restorer("run", engine, every=2, at_least="partial")
        found.append((restorer.global_step, restorer.resumed.level, (state(engine), saved)))
        while restorer.global_step < until:
            engine.module.seen = torch.cat([engine.module.seen, torch.tensor([restorer.global_step])])
            train(engine, engine.global_steps + 1)
            restorer.step()
        saved = state(engine)
    return found


def restorer_refusals():
    import deepspeed

    from ckpt_cli import CkptError, Restorer

    def kind_of(stage, optimized, frozen=None, **options):
        model = Net()
        model.frozen = frozen
        optimizer = optimized and torch.optim.Adam(optimized(model).parameters())
        config = {"train_batch_size": 1, "zero_optimization": {"stage": stage, "reduce_bucket_size": 500}}
        try:
            Restorer("run", deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], **options)
        except CkptError as error:
            return error.kind

    return {
        "left out": kind_of(3, lambda model: model.head),
        "int8": kind_of(0, lambda model: model, torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))),
        "no optimizer": kind_of(0, None),
        "another optimizer": kind_of(0, lambda model: model, optimizer=torch.optim.Adam(Net().parameters())),
    }


def restorer_at(folder, stage, settings, options):
    """The step and state that it resumes with, or else its refusal. A fresh start trains two steps, and saves."""
    from ckpt_cli import CkptError, Restorer

    engine = make_engine(stage, **settings)
    try:
        restorer = Restorer(folder, engine, every=1, **options)
    except CkptError as error:
        return str(error)
    while restorer.global_step < 2:
        train(engine, restorer.global_step + 1)
        restorer.step()
    return restorer.resumed.level, weights_of(engine)["weights"]


def resume_in_each(folders, options=None):
    """For each folder, the level at which a new engine resumes from it, or else the kind of the refusal."""
    from ckpt_cli import CkptError, resume

    found = []
    for folder in folders:
        engine = make_engine(2, seed=1)
        fresh = weights_of(engine)
        try:
            found.append(resume(engine, folder, **options or {}).level)
        except CkptError as error:
            found.append(error.kind if weights_of(engine) == fresh else "a changed engine")
    return found


def restorer_with_objects():
    """What `Restorer` makes of a scheduler whose state holds an object: by default, then in two trusting starts."""
    from fractions import Fraction

    from ckpt_cli import CkptError, Restorer

    found = []
    for trusted in (False, True, True):
        engine = make_engine(2)
        engine.lr_scheduler.share = Fraction(len(found), 7)
        try:
            restorer = Restorer("run", engine, every=1, trusted=trusted)
        except CkptError as error:
            found.append(error.kind)
            continue
        found.append((restorer.resumed.level, engine.lr_scheduler.share.numerator))
        train(engine, engine.global_steps + 1)
        restorer.step()
    return found
