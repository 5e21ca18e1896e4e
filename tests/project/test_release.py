"""The version, the lock and CI agree with the files around them."""

import re
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from ruamel.yaml import YAML

import ckpt_cli
from support import corpus
from support.cli import ckpt

# Only some builds of torch need these, and torch pins them itself.
CUDA_PACKAGES = ("nvidia-", "cuda-", "triton")


def lines_of(name):
    return [line for line in (corpus.ROOT / name).read_text().splitlines() if not line.startswith("#")]


def installed_for(requirements):
    """The installed version of each of these packages, and of all that they need."""
    versions, seen, waiting = {}, set(), [Requirement(each) for each in requirements]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if (name, *requirement.extras) in seen or name.startswith(CUDA_PACKAGES):
            continue
        seen.add((name, *requirement.extras))
        versions[name] = Version(metadata.version(name)).public
        assert requirement.specifier.contains(versions[name], prereleases=True), requirement
        for needed in map(Requirement, metadata.requires(name) or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *requirement.extras)):
                waiting.append(needed)
    return versions


def test_the_changelog_begins_with_this_version():
    headings = re.findall(r"^## (.*)", (corpus.ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == ckpt_cli.__version__
    assert headings == sorted(set(headings), key=Version, reverse=True)
    assert ckpt("--version").expect(0).out == f"ckpt {headings[0]}\n"


def test_the_lock_pins_every_package_of_the_environment():
    lines = lines_of("tests/requirements.lock")
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
    locked = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((corpus.ROOT / "pyproject.toml").read_text())["project"]
    installed = installed_for([*project["dependencies"], *lines_of("tests/requirements.txt")])
    assert {name: locked.get(name) for name in installed} == installed, "run scripts/lock"


def test_ci_runs_the_whole_of_scripts_test():
    workflow = YAML(typ="safe").load(corpus.ROOT / ".github/workflows/test.yml")
    assert [step["run"] for step in workflow["jobs"]["test"]["steps"] if "run" in step] == ["scripts/test"]
