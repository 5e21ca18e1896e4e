"""The checkpoints and commands that the suites share."""

import importlib.util
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.timing import Contender, compare, race, remove

CKPT = Path(sys.executable).with_name("ckpt")
_STOCK = Path(importlib.util.find_spec("deepspeed").origin).parent / "utils"
_GENERATOR = Path(__file__).with_name("make_large_checkpoint.py")


@dataclass
class Workshop:
    folder: Path
    rounds: int
    beside: Path | None = None
    """Another `ckpt`, such as the last release's, which runs each of our commands too."""
    converter: Path | None = None
    """llama.cpp's `convert_hf_to_gguf.py`, in its checkout."""
    _others: dict[str, Contender] = field(default_factory=dict)

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def checkpoint(self, name: str, *flags: object) -> Path:
        """Made in a process of its own, so that torch's memory is not counted against our children."""
        subprocess.run(
            [sys.executable, _GENERATOR, self.folder / name, *map(str, flags)], check=True, stdout=subprocess.DEVNULL
        )
        return self.folder / name

    def export(self, run: Path, name: str = "export.safetensors") -> Path:
        subprocess.run([CKPT, "convert-zero", run, self.folder / name, "--quiet", "--force"], check=True)
        return self.folder / name

    def clear(self) -> None:
        for path in list(self.folder.iterdir()):
            remove(path)

    def race(self, title: str, *contenders: Contender, cold: bool = False) -> None:
        self._others = {
            each.label: replace(each, label=f"{each.label} (the other)", command=[self.beside, *each.command[1:]])
            for each in deepcopy(contenders)
            if self.beside and each.command[0] == CKPT
        }
        race(title, [*contenders, *self._others.values()], self.out, self.rounds, cold)

    def compare_with_other(self, ours: Contender, target: str) -> None:
        """For a command of the last race. Targets are set against commit abd4c46."""
        if other := self._others.get(ours.label):
            compare(f"{ours.label}, times the time of the other ckpt", ours, other, target)

    def convert(self, label: str, run: Path, name: str, *flags: object) -> Contender:
        return Contender(label, [CKPT, "convert-zero", run, self.out / name, *flags], [run])

    def stock(self, script: str, run: Path, *flags: object) -> Contender:
        label = " ".join([script, *map(str, flags)])
        copy = shutil.copy(_STOCK / script, self.folder)  # where it is, DeepSpeed's types.py would shadow Python's
        return Contender(f"`{label}`", [sys.executable, copy, run, self.out, *flags], [run], most_rounds=2)

    def copy(self, path: Path) -> Contender:
        label = "`cp` of the output" if path.is_file() else "`cp -r` of the checkpoint"
        return Contender(label, ["cp", "-r", path, self.out], [path])
