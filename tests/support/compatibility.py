"""Looks at what `ckpt_cli` offers, through its public names only, so that any release can be looked at alike.

`tests/generators/make_compatibility_samples.py` stores what a release shows, and `tests/compatibility` compares.
Most functions work in the current folder, which `lay_out` has filled.
"""

import contextlib
import json
import os
import pkgutil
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

SAMPLES = corpus.ROOT / "tests" / "compatibility"
RELEASES = ("ea8fd22", "abd4c46")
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
    "sliced": "tensor-parallel/autotp-0.18.9-plain",
    "verl": "trainers/verl-fsdp2",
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

# The second release added these.
LATER_INVOCATIONS = """
inspect tags --history --include head.*
inspect lora --include *.0.*q_proj*
inspect verl --include *.0.*norm*
convert-zero tags {step}.safetensors --all-tags
convert-zero llama-lora out.safetensors --merge-lora --base llama-base --dtype fp32
average tags --last 2 --weights 1,3 --output out.safetensors
diff-state small.safetensors nested.pt --key-b state_dict --allow-rounding
prune tags --keep-last 1
prune tags --keep-last 2 --delete --apply
""".strip().splitlines()
# Each runs with --all-tags, and writes below `stored/all-tags`. Together they use every flag that shapes an output.
ALL_TAGS = """
tags plain-{step}.safetensors
tags {tag} --format torch --max-shard-size 2KB --dtype bf16
trainer keys-{step}.pt --include *.0.self_attn.* --exclude *o_proj* --strip-prefix model. --rename weight=w --dtype fp16
z2 dropped-{step} --tied drop --without-masters --max-shard-size 5GB
z2 copied-{step}.safetensors --tied copy --dtype fp32
frozen trained-{step}.safetensors --exclude-frozen-parameters --allow-missing
frozen filled-{step}.safetensors --base frozen.safetensors --new-keys head.*
trainer folder-{step} --names state-dict --dtype bf16
files ema-{tag}.safetensors --key ema
sliced joined-{step}.safetensors --tp-rules rules.yaml --dtype bf16
lora adapter-{step} --format peft
llama-lora merged-{step}.pt --merge-lora --base llama-base --dtype bf16 --adapter default --adapter-config c.json
""".strip().splitlines()
# `--all-tags` knows a save by the sizes and times of its files.
_SAVED_AT = 1_700_000_000


def released(release, sample):
    return json.loads((SAMPLES / release / f"{sample}.json").read_text())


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
    shutil.copytree(corpus.CORPUS / "lora/llama/z2/lean", folder / "llama-lora")
    shutil.copytree(corpus.CORPUS / "lora/llama/base", folder / "llama-base")
    shutil.copy(folder / "llama-lora/adapter_config.json", folder / "c.json")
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
    columns = dict.fromkeys(("*.[qkv]_proj.*", "*.gate_proj.*", "*.up_proj.*"), "{concat: 0}")
    rules = columns | dict.fromkeys(("*.o_proj.weight", "*.down_proj.weight"), "{concat: 1}") | {"*": "replicate"}
    (folder / "rules.yaml").write_text("".join(f'"{glob}": {rule}\n' for glob, rule in rules.items()))
    (folder / "files").mkdir()
    both = {f"{part}.{name}": each.clone() for part in ("model", "ema") for name, each in state.items()}
    save_file(both, folder / "files/step_3.safetensors")
    for path in folder.rglob("*"):
        os.utime(path, (_SAVED_AT, _SAVED_AT))


def convert_all_tags(line, *flags):
    run, out, *own = shlex.split(line)
    result = ckpt("convert-zero", run, f"stored/all-tags/{out}", "--all-tags", *own, *flags, "--json")
    return {each["state"] for each in result.expect(0).json["outputs"]}


def invoke(line):
    """Runs it beside fresh copies of the inputs that it names."""
    inputs, words = Path.cwd(), shlex.split(line)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in {word.partition("/")[0] for word in words} & set(os.listdir(inputs)):
            (shutil.copytree if (inputs / name).is_dir() else shutil.copy2)(inputs / name, name)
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


def public(name):
    """What a dotted name below `ckpt_cli` stands for."""
    return pkgutil.resolve_name(f"ckpt_cli.{name}")


def shown(value, paths):
    """As JSON, the attributes of `value` that the dotted `paths` name. A path leads through lists and mappings."""
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, bool | int | float | str):
        return value.replace(str(Path.cwd()), "$PWD") if isinstance(value, str) else value
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "values": value.tolist()}
    if isinstance(value, Mapping):
        return {str(key): shown(member, paths) for key, member in value.items()}
    if isinstance(value, Sequence):
        return [shown(member, paths) for member in value]
    if not paths:
        return shown(str(value), ())
    below = {}
    for path in paths:
        name, _, rest = path.partition(".")
        below.setdefault(name, []).extend(rest.split())
    return {name: shown(getattr(value, name), rest) for name, rest in below.items()}


def _raised(call):
    try:
        call()
    except ckpt_cli.CkptError as error:
        error.is_damage = isinstance(error, ckpt_cli.DamagedError)
        return error
    raise AssertionError("nothing was raised")


def _restorer():
    model = small_model()
    shutil.rmtree("fresh", ignore_errors=True)
    restorer = ckpt_cli.Restorer("fresh", model, torch.optim.SGD(model.parameters(), 0.1), None, None, 2)
    restorer.step()
    restorer.step()
    return ckpt_cli.Restorer("fresh", model, at_least="weights")


def _load_into(*args):
    return ckpt_cli.load_into(small_model(), *args)


_TABLE = "tensors.shape tensors.dtype"
_ERROR = "kind path hint is_damage"
_DIFF = "equal verdict only_in_a.name only_in_b.name changed.name"
_STATE_DIFF = f"{_DIFF} changed.max_abs shape_mismatch.name dtype_mismatch.name layers.name"
_MATCH = "loads coverage missing_keys unexpected_keys missing.name unexpected.name shape_mismatch.name"
_RESUMED = "resumed.level resumed.path resumed.tag resumed.global_steps resumed.skipped resumed.client_state"
# Each call, with the attributes of its result that the manuals show.
CALLS = {
    "open a tag": (lambda: ckpt_cli.open_checkpoint("tags", "global_step9"), _TABLE),
    "open a nested file": (lambda: ckpt_cli.open_checkpoint(Path("nested.pt"), key="ema"), _TABLE),
    "open a torn tag": (lambda: _raised(lambda: ckpt_cli.open_checkpoint("torn")), _ERROR),
    "open nothing": (lambda: _raised(lambda: ckpt_cli.open_checkpoint("nowhere")), _ERROR),
    "diff weights": (lambda: ckpt_cli.diff("nested.pt", "wider.safetensors", atol=1e-3), _STATE_DIFF),
    "diff renamed": (lambda: ckpt_cli.diff("prefixed.safetensors", "small.safetensors", auto_rename=True), _STATE_DIFF),
    "diff steps": (lambda: ckpt_cli.diff("tags", "tags", tag_a="global_step9", include=["head.*"]), _STATE_DIFF),
    "diff arguments": (lambda: ckpt_cli.diff("a.json", "b.yaml"), f"{_DIFF} changed.a changed.b"),
    "load_state_dict": (lambda: ckpt_cli.load_state_dict("nested.pt", key="ema", dtype=torch.bfloat16), ""),
    "load_checkpoint": (lambda: ckpt_cli.load_checkpoint("nested.pt"), ""),
    "load_into": (lambda: _load_into("wider.safetensors", False), _MATCH),
    "load_into, renamed": (lambda: _load_into("prefixed.safetensors", True, {r"^module\.": ""}), _MATCH),
    "load_into, strict": (lambda: _raised(lambda: _load_into("wider.safetensors", True)), _ERROR),
    "Restorer": (_restorer, f"global_step {_RESUMED}"),
}
LATER_CALLS = {
    "all problems": (lambda: _raised(lambda: ckpt_cli.open_checkpoint("torn")), "problems.kind problems.tensors"),
    "the sides of a diff": (
        lambda: ckpt_cli.diff("prefixed.safetensors", "small.safetensors"),
        "a.tensors.shape b.tensors.shape compared.name renames.flag renames.is_flag",
    ),
    "the sides of a diff of arguments": (lambda: ckpt_cli.diff("a.json", "b.yaml"), "a b compared"),
    "the causes of a match": (
        lambda: _load_into("wider.safetensors", False),
        "unexpected.cause.kind dtype_mismatch.name groups.kind suggested_renames.rule",
    ),
    "restore": (lambda: ckpt_cli.restore("torn"), "level skipped.level actions.path actions.to"),
    "prune": (lambda: ckpt_cli.prune("tags", keep_last=1), "is_whole checkpoints.action"),
}


def returned(name):
    call, paths = (CALLS | LATER_CALLS)[name]
    return shown(call(), paths.split())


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
