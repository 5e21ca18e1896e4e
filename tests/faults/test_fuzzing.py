"""Seeded damage: never a traceback or a hang, and with checksums, the exact weights or exit 2."""

import pytest

from support.fuzzing import TARGETS, Bench


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_random_damage(target, tmp_path):
    bench = Bench(target, tmp_path)
    seeds = range(10 if bench.target.case.startswith("trainers/") else 30)  # those take longer to open
    assert 2 in [bench.attempt(seed) for seed in seeds]
