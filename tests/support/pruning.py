"""Runs `ckpt prune`, and reads what it left."""

import ckpt_cli
from support.cli import ckpt

ONE = ("--keep-last", 1, "--apply")


def prune(run, *flags, code=0):
    return ckpt("prune", run, *flags, "--json").expect(code).json


def actions(report):
    return [each["action"] for each in report["checkpoints"]]


def weights(path):
    opened = ckpt_cli.open_checkpoint(path)
    return {name: (each.dtype.name, opened.read(name, verify=True).tobytes()) for name, each in opened.tensors.items()}
