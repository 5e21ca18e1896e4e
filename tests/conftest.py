import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

TESTS = Path(__file__).parent

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", COLUMNS="80")
os.environ.pop("FORCE_COLOR", None)
# For child processes: our support modules, and the `ninja` that DeepSpeed compiles with.
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS / "generators")])
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

gc.set_threshold(50_000)
pytest.register_assert_rewrite("support")
pytest_plugins = ["support.plugins.followed_hints", "support.plugins.keyword", "support.plugins.markers"]
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Otherwise every full collection walks all of torch and transformers, and makes a fork copy their pages."""
    gc.freeze()


@pytest.fixture
def tmp_path(tmp_path):
    """ckpt looks for a tag in the folder above a hollow file, where it must not meet other tests' folders."""
    (tmp_path / "t").mkdir()
    return tmp_path / "t"
