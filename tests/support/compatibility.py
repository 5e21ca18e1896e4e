"""Looks at what `ckpt_cli` offers, through its public names only, so that any release can be looked at alike.

`tests/generators/make_compatibility_samples.py` stores what a release shows, and `tests/compatibility` compares.
Most functions work in the current folder, which `lay_out` has filled.
"""

import contextlib
import inspect
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path

import torch
import typer
from torch import nn

import ckpt_cli
from ckpt_cli.commands.app import app
from support import corpus
from support.cli import ckpt

INPUTS = {
    "z2": "z2-bf16-w3-tied",
    "z3": "z3-bf16-w3-buffers",
    "tags": "z2-bf16-w2-three-tags",
    "frozen": "z2-bf16-w2-exclude-frozen",
    "lightning": "lightning-z2-plain",
    "trainer": "hf-llama-z3",
    "lora": "hf-lora-z3",
    "dcp": "dcp-fsdp2-w2",
    "universal": "universal-z3-bf16-w2",
}
# Each runs with --json.
INVOCATIONS = """
inspect z2 --tensors --optimizer --stats --verify --all -j 1
inspect z3 --include *.bias --strip-prefix blocks. --rename bias=b -q
inspect tags -t global_step9 --exclude *.weight
inspect lightning --include *.bias
inspect trainer --include lm_head.*
inspect dcp --include *.bias
inspect universal --include *.bias
inspect nested.pt --key ema
inspect small.safetensors --report report.md --force --no-fsync
inspect torn
inspect flipped --verify --include *.bias
inspect tags --tag nothing
inspect nowhere
inspect a.json
inspect z2 --no-such-flag
convert-zero z2 out.safetensors --strict
convert-zero z2 out.pt --tied drop --dtype bf16 --no-crc
convert-zero z3 out --max_shard_size 1KB --dtype fp16
convert-zero z3 out --format torch --max-shard-size 1GiB --dry-run
convert-zero tags out.bin --tag global_step9 --without-masters
convert-zero lightning out.ckpt
convert-zero trainer out
convert-zero lora out --format peft
convert-zero frozen out.safetensors --exclude_frozen_parameters
convert-zero frozen out.safetensors --strict
convert-zero frozen out.safetensors --base frozen.safetensors
convert-zero node-0 out.safetensors --also node-1
convert-zero node-0 out.safetensors
convert-zero flipped out.safetensors
convert-zero z2 small.safetensors
convert-zero z2 small.safetensors --force
convert-zero z2 z2/global_step3/out.safetensors
convert-zero z2 out --max-shard-size large
convert-zero small.safetensors out.pt --rename .*=same
diff-state z2 z2.safetensors
diff-state tags tags --tag-a global_step9 --optimizer --metadata --include head.*
diff-state tags tags --tag-a global_step9 --atol 10 --rtol 0.1 --include head.*
diff-state small.safetensors wider.safetensors
diff-state small.safetensors prefixed.safetensors --keys-only
diff-state small.safetensors prefixed.safetensors --auto-rename
diff-state nested.pt small.safetensors --key-a state_dict --ignore-dtype
diff-state a.json b.yaml
diff-state a.json b.yaml --keys-only --exclude seed
diff-state a.json z2
load-mismatch z2 z2.safetensors
load-mismatch prefixed.safetensors small.safetensors
load-mismatch prefixed.safetensors small.safetensors --auto-rename -o out.safetensors
load-mismatch small.safetensors wider.safetensors --min-coverage 0.1
load-mismatch small.safetensors wider.safetensors --resize --fill --output out.pt
load-mismatch small.safetensors nested.pt --model-key ema
restore tags
restore tags --tag global_step9 --model z2.safetensors
restore torn
restore torn --apply
restore tags --to copy
restore z2 --to resized --world-size 2 --stage 3 --sub-group-size 1000
restore node-0 --also node-1
restore lightning
restore trainer
restore nowhere
restore tags --world-size 3
""".strip().splitlines()

# Where bytes lie is the engine's business. `args` is that of every exception.
_UNPROMISED = {"data", "copy", "states", "identity", "storage", "storage_class", "typed", "args"}


def small_model(outputs=2):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, outputs))
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.arange(each.numel()).view(each.shape) / 8 - 0.5)
    return model


def lay_out(folder):
    """Real checkpoints, damaged ones and small files, under short names."""
    from safetensors.torch import save_file

    for name, case in INPUTS.items():
        shutil.copytree(corpus.CORPUS / case / "ckpt", folder / name)
    for name in ("z2", "frozen"):
        shutil.copy(corpus.CORPUS / INPUTS[name] / "expected.safetensors", folder / f"{name}.safetensors")
    for name, like in (("torn", "tags"), ("flipped", "z2"), ("node-0", "z2"), ("node-1", "z2")):
        shutil.copytree(folder / like, folder / name)
    shard = corpus.only(folder / "torn" / (folder / "torn/latest").read_text(), "*rank_1_*optim*")
    shard.write_bytes(shard.read_bytes()[:1000])
    shard = corpus.only(folder / "flipped", "*rank_1_*optim*")
    for storage in range(4):  # the master is one of them
        corpus.flip_bit(shard, corpus.entry_offset(shard, f"data/{storage}"))
    corpus.only(folder / "node-0", "*rank_2_*optim*").unlink()
    for rank in (0, 1):
        corpus.only(folder / "node-1", f"*pp_rank_{rank}_*optim*").unlink()
    state = small_model().state_dict()
    save_file(state, folder / "small.safetensors")
    save_file({f"module.{name}": each for name, each in state.items()}, folder / "prefixed.safetensors")
    save_file({**small_model(3).state_dict(), "scale": torch.ones(2)}, folder / "wider.safetensors")
    halved = {name: each.half() for name, each in state.items()}
    torch.save({"state_dict": halved, "ema": state, "epoch": 3}, folder / "nested.pt")
    (folder / "a.json").write_text('{"lr": 1e-3, "seed": 1, // why not\n "layers": [1, 2],}')
    (folder / "b.yaml").write_text("lr: 2e-3\nlayers: [1, 2]\n")


def invoke(line):
    """Runs it beside fresh copies of the inputs that it names."""
    inputs, words = Path.cwd(), shlex.split(line)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in {word.partition("/")[0] for word in words} & set(os.listdir(inputs)):
            (shutil.copytree if (inputs / name).is_dir() else shutil.copy)(inputs / name, name)
        result = ckpt(*words, "--json")
        printed = json.loads(result.out.replace(str(Path.cwd()), "$PWD")) if result.out else None
    return {"code": result.code, "json": printed}


def flags():
    """For each command, its arguments in order, and how each spelling of a flag is used."""
    root = typer.main.get_command(app)
    found = {}
    for name, command in {"": root, **root.commands}.items():
        options = [each for each in command.params if each.param_type_name == "option"]
        found[name] = {
            "required": sum(each.required for each in command.params),
            "flags": {
                spelling: "switch" if each.is_flag else "values" if each.multiple else "value"
                for each in options
                for spelling in (*each.opts, *each.secondary_opts)
            },
        }
    return found


def parameters_of(function):
    return [
        {"name": each.name, "kind": each.kind.name, **({} if each.default is each.empty else {"default": each.default})}
        for each in inspect.signature(function).parameters.values()
    ]


def exported():
    """Each exported name's parameters; for a class, also its exported bases and its methods."""
    found = {}
    for name in ckpt_cli.__all__:
        value = getattr(ckpt_cli, name)
        found[name] = {"": parameters_of(value)} if callable(value) else {}
        if inspect.isclass(value):
            methods = inspect.getmembers(value, lambda each: inspect.isfunction(each) or inspect.ismethod(each))
            found[name].update({each: parameters_of(method) for each, method in methods if each[0] != "_"})
    return json.loads(json.dumps(found, default=repr))


def shown(value, depth=3):
    """`value` as JSON: a record as its public attributes, and a table or a path inside one by its name."""
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, bool | int | float | str):
        return value.replace(str(Path.cwd()), "$PWD") if isinstance(value, str) else value
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "values": value.tolist()}
    if isinstance(value, Mapping):
        return {str(key): shown(member, depth) for key, member in value.items()}
    if isinstance(value, Sequence):
        return [shown(member, depth) for member in value]
    if isinstance(value, Path) or hasattr(value, "is_folder") or hasattr(value, "read_into"):
        return shown(str(value))
    names = [name for name in dir(value) if name[0] != "_" and name not in _UNPROMISED]
    members = {name: getattr(value, name) for name in names} if depth else {}
    return {
        name: shown(member, 0 if isinstance(member, ckpt_cli.Checkpoint) else depth - 1)
        for name, member in members.items()
        if not callable(member)
    }


def _raised(call):
    try:
        call()
    except ckpt_cli.CkptError as error:
        classes = ("DamagedError", "UnsupportedError")
        return {**shown(error), **{name: isinstance(error, getattr(ckpt_cli, name)) for name in classes}}
    raise AssertionError("nothing was raised")


def _restorer():
    model = small_model()
    restorer = ckpt_cli.Restorer("fresh", model, torch.optim.SGD(model.parameters(), 0.1), None, None, 2)
    return [restorer.step(), restorer.step(), restorer, ckpt_cli.Restorer("fresh", model, at_least="weights").resumed]


CALLS = {
    "open a tag": lambda: ckpt_cli.open_checkpoint("tags", "global_step9"),
    "open a nested file": lambda: ckpt_cli.open_checkpoint(Path("nested.pt"), key="ema"),
    "open a torn tag": lambda: _raised(lambda: ckpt_cli.open_checkpoint("torn")),
    "open nothing": lambda: _raised(lambda: ckpt_cli.open_checkpoint("nowhere")),
    "diff weights": lambda: ckpt_cli.diff("nested.pt", "wider.safetensors", atol=1e-3),
    "diff renamed": lambda: ckpt_cli.diff("prefixed.safetensors", "small.safetensors", auto_rename=True),
    "diff steps": lambda: ckpt_cli.diff("tags", "tags", tag_a="global_step9", include=["head.*"], optimizer=True),
    "diff arguments": lambda: ckpt_cli.diff("a.json", "b.yaml"),
    "load_state_dict": lambda: ckpt_cli.load_state_dict("nested.pt", key="ema", dtype=torch.bfloat16),
    "load_checkpoint": lambda: ckpt_cli.load_checkpoint("nested.pt"),
    "load_into": lambda: ckpt_cli.load_into(small_model(), "wider.safetensors", strict=False),
    "load_into, renamed": lambda: ckpt_cli.load_into(small_model(), "prefixed.safetensors", True, {r"^module\.": ""}),
    "load_into, strict": lambda: _raised(lambda: ckpt_cli.load_into(small_model(), "wider.safetensors", True)),
    "save": lambda: ckpt_cli.save({"step": 1}, "saved.pt", False, 0),
    "Restorer": _restorer,
}


def restorer_loop(folder, until, stage=None, seed=0):
    """Plain torch, or on each rank a DeepSpeed engine of that stage. Dropout makes the random state count."""
    torch.manual_seed(seed)
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    parts = [model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]
    if stage is not None:
        parts = [model := _engine(*parts, stage)]
    restorer = ckpt_cli.Restorer(folder, *parts, every=2, args={"lr": 0.05})
    start, losses = restorer.global_step, []
    while restorer.global_step < until:
        loss = model(torch.rand(4, 3)).square().mean()
        if stage is None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            parts[2].step()
        else:
            model.backward(loss)
            model.step()
        losses.append(loss.item())
        restorer.step()
    return {"start": start, "level": restorer.resumed.level, "losses": losses}


def _engine(model, optimizer, scheduler, stage):
    import deepspeed

    zero = {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
