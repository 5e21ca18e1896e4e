"""Damages one file of a real checkpoint at random, and judges what `ckpt` makes of it.

The tests run a few seeds of each target; `scripts/fuzz` runs as many as time allows.
"""

import io
import os
import random
import shutil
import signal
import zipfile
from dataclasses import dataclass
from pathlib import Path

from support import corpus
from support.cli import ckpt
from support.small_tokenizer import save_small_tokenizer

_PATIENCE_S = 30
_TOKENS = [
    b"\xff\xff\xff\xff",
    b"\0\0\0\0",
    b"\xff" * 8,
    b"-1",
    b"9" * 25,
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"../",
    b"*a",
    b"&a ",
    b"N",
    b"]",
    b"K\0",
]


@dataclass(frozen=True)
class Target:
    case: str
    pattern: str
    has_checksums: bool = False
    """Then the only right outcomes are the exact weights and a refusal."""
    inside_pickle: bool = False
    """Damage the pickle and correct its CRC, so that the parsers and layouts behind the CRC are reached."""
    export: tuple = ()
    """Convert the case with these flags first, and damage the result."""
    rules: str = ""
    has_base: bool = False
    """Convert it with the case's config, which maps its names."""
    gguf: str = ""
    """`from`: damage the case's GGUF file. `to`: write the case as GGUF."""


_RULES = (
    '"*.up_proj.*": {concat: 0, sub_parameters: 1}\n"*.down_proj.weight":\n  concat: 1\n  rows: 7\n"*": replicate\n'
)
_LAYOUTS = ("z2-bf16-w3-aligned", "z3-bf16-w3-frozen", "z0-bf16-w2", "moe-z1-bf16-w2-ep2", "pipe-z0-bf16-w2-pp2")
_LAYOUTS += ("tp-z1-bf16-w2-tp2", "autoep-z3-bf16-w4-ep2", "lightning-z2", "universal-z2-bf16-w3", "old-0.4.5-z3")
_RANK_FILES = ("verl-strided", "verl-sharded-tensors", "torch2.5-fsdp2-hybrid", "megatron-ranks-experts")
TARGETS = {
    "zip-stage-2": Target("z2-bf16-w3-buffers", "*.pt", has_checksums=True),
    "zip-stage-3": Target("z3-bf16-w3-frozen", "*.pt", has_checksums=True),
    "zip-stage-0": Target("z0-bf16-w2", "*.pt", has_checksums=True),
    "zip-experts": Target("autoep-z2-bf16-w2-ep2", "*.pt", has_checksums=True),
    "zip-pipeline": Target("pipe-z1-bf16-w4-pp2-dp2", "*.pt", has_checksums=True),
    "dcp-chunks": Target("dcp-tp-dim1-w2", "*.distcp", has_checksums=True),
    "dcp-metadata": Target("dcp-tp-dim1-w2", ".metadata"),
    "legacy": Target("z3-bf16-w2-python-writer", "*.pt"),
    "safetensors": Target("z2-bf16-w3-buffers", "*.safetensors", export=("--dtype", "bf16")),
    "index": Target("z2-bf16-w3", "*.index.json", export=("--max-shard-size", "1KB")),
    "gguf": Target("hf-llama-z3", "*.gguf", gguf="from"),
    "gguf-tokenizer": Target("hf-llama-z3", "tokenizer*.json", gguf="to"),
    "gguf-config": Target("hf-mixtral-z3", "checkpoint-4/*config.json", gguf="to"),
    "rules": Target("tp-z1-bf16-w2-tp2", "rules.yaml", rules=_RULES),
    "fsdp": Target("trainers/verl-fsdp2", "global_step_4/actor/model_*.pt", has_checksums=True),
    "megatron-ranks": Target("trainers/megatron-ranks", "iter_0000002/*/*.pt", has_checksums=True),
    "megatron-chunks": Target("trainers/megatron-dist-llama", "*.distcp", has_checksums=True),
    "megatron-metadata": Target("trainers/megatron-dist-singleton", "*metadata*"),
    "megatron-config": Target("trainers/megatron-dist-llama", "config.json", has_base=True),
    "torchtitan-metadata": Target("trainers/torchtitan0.4-llama", ".metadata", has_base=True),
    "hub-shards": Target("trainers/hub-shards-tp", "*.safetensors"),
    "pickle-megatron-arguments": Target("trainers/megatron-ranks-mistral", "*.pt", inside_pickle=True, has_base=True),
    **{f"pickle-{case}": Target(f"trainers/{case}", "model*.pt", inside_pickle=True) for case in _RANK_FILES},
    **{f"pickle-{case}": Target(case, "*.pt", inside_pickle=True) for case in _LAYOUTS},
}


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        # Headers and directories are at the ends.
        reach = rng.choice([len(content), 300]) or 1
        at = rng.randrange(min(reach, len(content)) or 1)
        at = at if rng.random() < 0.6 else max(0, len(content) - 1 - at)
        count, token = rng.choice([1, 2, 4, 60]), rng.choice(_TOKENS)
        match rng.randrange(9):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + count]
            case 2:
                content[at:at] = token
            case 3:
                content[at : at + len(token)] = token
            case 4:
                content[at : at + count] = rng.randbytes(count)
            case _ if content:
                content[at] ^= 1 << rng.randrange(8)
    return bytes(content)


def _with_mutated_pickle(content, rng):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), rng) if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()


class Bench:
    def __init__(self, name, folder):
        self.name, self.target = name, TARGETS[name]
        self.run, self.out, self.flags = (
            corpus.copy_of(self.target.case, folder),
            folder / "out.safetensors",
            ["--json", "--jobs", "1"],
        )
        self.source = self.run
        if self.target.gguf:
            save_small_tokenizer(self.run)
            self.out = folder / "out.gguf"
        if self.target.gguf == "from":
            self.source, self.out = self.run / "model.gguf", folder / "out.safetensors"
            ckpt("export", self.run, self.source, "--quantize", "q8_0", "--no-fsync").expect(0)
        if self.target.export:
            shutil.rmtree(self.run)
            ckpt("convert-zero", corpus.source(self.target.case), self.run, *self.target.export).expect(0)
        if self.target.rules:
            (self.run / "rules.yaml").write_text(self.target.rules)
            self.flags += ["--tp-rules", self.run / "rules.yaml"]
        base = corpus.CORPUS / self.target.case / "base"
        self.base = ["--base", shutil.copytree(base, self.run / "base")] if self.target.has_base else []
        self._convert().expect(0)
        self.truth = self.out.read_bytes()

    def _convert(self):
        self.out.unlink(missing_ok=True)
        accepted = ["--allow-missing", "--accept", "extra-state-dropped,world-size-unknown"]
        return ckpt("convert-zero", self.source, self.out, "--no-fsync", *accepted, *self.base, *self.flags)

    def attempt(self, seed):
        """Raises AssertionError if this seed's damage is handled badly. Returns the exit code."""
        rng = random.Random(f"{self.name} {seed}")
        path = Path(rng.choice(sorted(self.run.rglob(self.target.pattern))))
        original = path.read_bytes()
        path.write_bytes(_with_mutated_pickle(original, rng) if self.target.inside_pickle else mutated(original, rng))
        previous = signal.signal(signal.SIGALRM, _hung)
        signal.alarm(_PATIENCE_S)
        try:
            converted, inspected = (
                self._convert(),
                ckpt("inspect", self.source, "--verify", "--optimizer", "--tensors", *self.flags[seed % 2 :]),
            )
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous)
            path.write_bytes(original)
        assert converted.expect(converted.code).code in (0, 2)
        assert inspected.expect(inspected.code).code in (0, 1, 2)
        assert sorted(os.listdir(self.run.parent)) == (["run"] if converted.code else [self.out.name, "run"])
        if self.target.has_checksums and not converted.code:
            assert self.out.read_bytes() == self.truth, "wrong weights, with exit 0"
        return converted.code


def _hung(*_):
    raise AssertionError(f"no answer in {_PATIENCE_S} s")
