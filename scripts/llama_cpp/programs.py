"""llama.cpp's programs, which must be on PATH."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

_PATIENCE_S = 120


def last_logits(model: Path, prompt: str, *flags: object) -> tuple[list[int], np.ndarray]:
    """The prompt's ids, and the logits after it, all computed in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1"]
        command = ["llama-debug", "-m", model, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *exact]
        done = subprocess.run([*map(str, [*command, *flags])], capture_output=True, check=False)
        assert not done.returncode, done.stderr[-2000:].decode(errors="replace")
        ids = np.fromfile(Path(folder, f"llamacpp-{model.stem}-tokens.bin"), np.int32)
        return ids.tolist(), np.fromfile(Path(folder, f"llamacpp-{model.stem}.bin"), np.float32)


@contextmanager
def serving(model: Path) -> Iterator[Callable[..., Any]]:
    """Gives a function that posts to `llama-server` on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, **body: object) -> Any:
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with opener.open(request, timeout=_PATIENCE_S) as response:
            return json.load(response)

    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, "-c", 256, "-t", 1, "--no-warmup"]
    with tempfile.TemporaryFile() as log, subprocess.Popen([*map(str, command)], stdout=log, stderr=log) as server:
        try:
            deadline, is_ready = time.monotonic() + _PATIENCE_S, False
            while not is_ready and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
                with suppress(OSError):
                    is_ready = bool(post("/tokenize", content="a"))
            if not is_ready:
                log.seek(0)
                raise AssertionError(log.read()[-2000:].decode(errors="replace"))
            yield post
        finally:
            server.kill()
