"""The manual's Python examples run. Those of one page run in order, and share their names."""

from pathlib import Path

import pytest
from project.test_manual import PAGES, blocks, readers_folder  # noqa: F401 (a fixture)

from support.examples import run_examples
from support.ranks import run_ranks


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page):
    examples = blocks(page, "python")
    assert len(examples) == page.read_text().count("```py")
    if any("deepspeed.initialize" in each for each in examples):
        run_ranks(run_examples, page.name, examples, world_size=1, folder=Path.cwd())
    else:
        run_examples(page.name, examples)
