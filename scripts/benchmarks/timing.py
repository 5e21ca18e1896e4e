"""Times commands as whole processes on the same files. They take turns, since a machine's speed drifts."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass
class Contender:
    label: str
    command: Sequence[object]
    reads: Sequence[Path] = ()
    exit_code: int = 0
    most_rounds: int = 99
    """For commands that are too slow to repeat often."""
    prepare: Callable[[], object] = lambda: None
    """Runs before each round, and is not timed."""
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    user_seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_seconds)

    @property
    def user(self) -> float:
        return statistics.median(self.user_seconds)


def synced(contender: Contender) -> Contender:
    command = ["sh", "-c", '"$@" && sync', "sh", *contender.command]
    return replace(contender, label=f"{contender.label}, and `sync`", command=command)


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
    contender.cpu_seconds.append(usage.ru_utime + usage.ru_stime)
    contender.user_seconds.append(usage.ru_utime)
    contender.peak_mib = max(contender.peak_mib, usage.ru_maxrss / 1024)


def race(title: str, contenders: Sequence[Contender], scratch: Path, rounds: int, cold: bool = False) -> None:
    """Prints a Markdown table. Commands write into `scratch`, which is emptied just before each run."""
    for number in range(rounds):
        # What ran just before decides how much memory the kernel has at hand, so the order turns round.
        for contender in reversed(contenders) if number % 2 else contenders:
            if number < contender.most_rounds and not contender.failure:
                remove(scratch)
                scratch.mkdir()
                contender.prepare()
                os.sync()
                set_cache(contender.reads, cold)
                _run(contender)
    remove(scratch)
    print(f"\n{title}\n\n| Command | Median (s) | Range (s) | CPU (s) | Runs | Peak (MiB) |\n|---|--:|--:|--:|--:|--:|")
    for each in contenders:
        times = f"{each.failure or f'{each.median:.2f}'} | {min(each.seconds):.2f} to {max(each.seconds):.2f}"
        print(f"| {each.label} | {times} | {each.cpu:.2f} | {len(each.seconds)} | {each.peak_mib:,.0f} |")
    print(flush=True)


def compare(words: str, numerator: Contender, denominator: Contender, target: str = "", by: str = "median") -> None:
    if not numerator.failure and not denominator.failure:
        ratio = getattr(numerator, by) / getattr(denominator, by)
        print(f"- {words}: {ratio:.2f}x" + (f" (target: {target})" if target else ""), flush=True)
