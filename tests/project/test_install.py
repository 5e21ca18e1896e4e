"""A plain install, outside the checkout and without torch. `scripts/check-install` tries other Pythons."""

import subprocess
import sys

import pytest

from support import corpus


@pytest.mark.slow
def test_wheel_converts_without_torch():
    done = subprocess.run(
        [corpus.ROOT / "scripts" / "check-install", "wheel", sys.executable], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("wheel: ok\n")
