"""Times commands as whole processes, one after the other on the same files."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Contender:
    label: str
    command: Sequence[object]
    reads: Sequence[Path] = ()
    exit_code: int = 0
    most_rounds: int = 99
    """For commands that are too slow to repeat often."""
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    failure: str | None = None

    @property
    def best(self) -> float:
        return min(self.seconds)


def files_in(paths: Sequence[Path]) -> list[Path]:
    return [
        file for path in paths for file in ([path] if path.is_file() else sorted(path.rglob("*"))) if file.is_file()
    ]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def set_cache(paths: Sequence[Path], cold: bool) -> None:
    buffer = bytearray(4 << 20)
    for path in files_in(paths):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def _first_to_be_killed() -> None:
    """The stock scripts can run out of memory; then they should die, and nothing else."""
    Path("/proc/self/oom_score_adj").write_text("1000")


def _run(contender: Contender) -> None:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        command = list(map(str, contender.command))
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, preexec_fn=_first_to_be_killed)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode == -9:
            contender.failure = "out of memory"
        elif process.returncode != contender.exit_code:
            log.seek(0)
            raise RuntimeError(f"{command} exited {process.returncode}: {log.read()[-2000:].decode(errors='replace')}")
    contender.seconds.append(seconds)
    contender.peak_mib = max(contender.peak_mib, usage.ru_maxrss / 1024)


def race(title: str, contenders: Sequence[Contender], scratch: Path, rounds: int, cold: bool = False) -> None:
    """Prints a Markdown table. Commands write into `scratch`, which is emptied just before each run."""
    os.sync()
    for contender in contenders:
        for _ in range(min(rounds, contender.most_rounds)):
            if cold or not contender.seconds:
                set_cache(contender.reads, cold)
            remove(scratch)
            scratch.mkdir()
            _run(contender)
            if contender.failure:
                break
    remove(scratch)
    print(f"\n{title}\n\n| Command | Best (s) | Median (s) | Runs | Peak (MiB) |\n|---|--:|--:|--:|--:|")
    for each in contenders:
        times = f"{each.failure} | " if each.failure else f"{each.best:.2f} | {statistics.median(each.seconds):.2f}"
        print(f"| {each.label} | {times} | {len(each.seconds)} | {each.peak_mib:,.0f} |")
    print(flush=True)


def compare(words: str, numerator: Contender, denominator: Contender, target: str = "") -> None:
    if not numerator.failure and not denominator.failure:
        print(
            f"- {words}: {numerator.best / denominator.best:.2f}x" + (f" (target: {target})" if target else ""),
            flush=True,
        )
