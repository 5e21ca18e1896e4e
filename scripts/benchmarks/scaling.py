"""Two threads against one, and the share of the time that the GIL is held. Run as a program, it is the timed ckpt."""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.casting import export_to, llama
from benchmarks.timing import Contender, remove
from benchmarks.workshop import Workshop

_ROUNDS = 3
_SAMPLES_A_SECOND = 400
_PY_SPY = "py-spy>=0.4"


def threads(shop: Workshop) -> None:
    """--jobs 2 against 1, and the GIL's share. It installs py-spy into its own folder."""
    run, tools = llama(shop), shop.folder / "tools"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tools, _PY_SPY], check=True)
    # Synced outputs go past the page cache, which takes one writer at a time, and at an unsteady pace.
    jobs = {output: export_to(output, run, shop.out).command[1:] for output in ("bf16", "Q8_0", "FP8")}
    jobs["`inspect --verify`"] = ["inspect", run, "--verify"]
    program, rows = [sys.executable, "-m", __name__], []
    for name, job in jobs.items():
        logs = [shop.folder / f"{name}-{count}.log" for count in (1, 2)]
        one, two = (
            Contender(f"{name}, --jobs {count}", [*program, log, *job, "--jobs", count], [run], most_rounds=_ROUNDS)
            for count, log in enumerate(logs, 1)
        )
        shop.race(f"1 B parameters, 8 ranks, stage 3, from the cache, synced: {name}", one, two)
        slow, fast = (statistics.median(map(float, log.read_text().split())) for log in logs)
        counts = []
        for which in (["--gil"], []):
            command = [*program, os.devnull, *job, "--jobs", 1, "--readers", 1]
            counts.append(_samples(tools / "bin" / "py-spy", which, command, shop.folder / "stacks"))
            remove(shop.out)
        rows.append(f"| {name} | {one.median / two.median:.2f}x | {slow / fast:.2f}x | {counts[0] / counts[1]:.0%} |")
    print("Two threads against one (target: at least 1.8x), and how much of one thread's work holds the GIL\n")
    print("| Job | Whole process | While streaming | GIL held |\n|---|--:|--:|--:|", *rows, sep="\n", flush=True)


def _samples(py_spy: Path, which: list[str], command: list[object], stacks: Path) -> int:
    """How many fell into the engine's threads. py-spy leaves out those that wait."""
    flags = [*which, "--rate", _SAMPLES_A_SECOND, "--format", "raw", "--output", stacks]
    stacks.unlink(missing_ok=True)
    # py-spy's exit code says nothing: it may fail to wait for a child that has just ended.
    subprocess.run(list(map(str, [py_spy, "record", *flags, "--", *command])), capture_output=True, check=False)
    return sum(
        int(line.rpartition(" ")[2]) for line in stacks.read_text().splitlines() if re.search(r"[;.]serve \(", line)
    )


def _run_timed(log: str) -> None:
    """Adds to `log` the seconds spent in the engine, which is all that grows with the size of the tensors."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import ckpt_cli.core.data.casts  # noqa: F401 (or the first window would pay for it)
    from ckpt_cli.__main__ import main
    from ckpt_cli.core.stream.engine import Stream

    each, seconds = Stream.each, []

    def timed(*arguments) -> None:
        started = time.perf_counter()
        each(*arguments)
        seconds.append(time.perf_counter() - started)

    Stream.each = timed
    try:
        main()
    finally:
        with open(log, "a") as file:
            print(sum(seconds), file=file)


if __name__ == "__main__":
    _run_timed(sys.argv.pop(1))
