"""Why Python's C unpickler does not read checkpoints: what it would gain, and which limits it would lose."""

import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

from benchmarks.workshop import Workshop

_HERE = Path(__file__).parent
_ALIKE = sys.hash_info.modulus  # its multiples have one hash


def _with_keys(*keys: bytes) -> bytes:
    items = b"".join(key + pickle.NONE for key in keys)
    return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP


def _past_the_limits() -> dict[str, bytes]:
    """None names a class, so no hook of the C unpickler is ever called."""
    doubled = pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2
    alike = (pickle.LONG1 + b"\x0b" + (index * _ALIKE).to_bytes(11, "little") for index in range(200_000))
    return {
        "A memo index of 2**25": pickle.NONE + pickle.LONG_BINPUT + (1 << 25).to_bytes(4, "little") + pickle.STOP,
        "A key nested 1,000,000 deep": _with_keys(pickle.EMPTY_TUPLE + pickle.TUPLE1 * 1_000_000),
        "A key of 64 doubled tuples": _with_keys(pickle.EMPTY_TUPLE + doubled * 64),
        "200,000 long integers as keys": _with_keys(*alike),
        "4,000,000 sets": pickle.EMPTY_SET * 4_000_000 + pickle.STOP,
    }


def _row(label: str, path: Path, *readers: str) -> None:
    cells = []
    for reader in readers:
        done = subprocess.run([sys.executable, _HERE / "read_pickle.py", reader, path], stdout=subprocess.PIPE)
        if done.returncode >= 0:
            done.check_returncode()
        cells.append(done.stdout.decode().strip() or f"ended by {signal.Signals(-done.returncode).name}")
    print(f"| {label} | {path.stat().st_size:,} | {' | '.join(cells)} |", flush=True)


def unpickler(shop: Workshop) -> None:
    """Our reader of pickles beside Python's C unpickler, on large ones and on those past the limits."""
    path, wide = shop.folder / "data.pkl", shop.folder / "wide"
    run = shop.checkpoint("run", "--ranks", 1, "--layers", 11111, "--hidden", 4, "--vocab", 9, "--no-moments")
    with zipfile.ZipFile(next(run.rglob("*model_states.pt"))) as archive:
        path.write_bytes(archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))
    subprocess.run([sys.executable, _HERE / "make_wide_dcp.py", wide], check=True)
    print("\n| Pickle | Bytes | Ours | C | Only listing its instructions, with pickletools |\n|---|--:|---|---|---|")
    _row("100,002 tensors", path, "ours", "c", "scan")
    _row("A distributed checkpoint's `.metadata`", wide / ".metadata", "ours", "c", "scan")
    print("\n| Pickle | Bytes | Ours | C |\n|---|--:|---|---|")
    for label, content in _past_the_limits().items():
        path.write_bytes(content)
        _row(label, path, "ours", "c")
