"""Exports the state dict of every model type that can be built small, and compares it with `save_pretrained`.

    HF_HUB_OFFLINE=1 PYTHONPATH=scripts python -m hub_names.sweep FOLDER [PACKAGE...]

The models stay in FOLDER, and a second run takes them from there. It exits with 1 if any export is silently wrong.
"""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from safetensors import deserialize

import ckpt_cli
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.operations.convert import convert
from ckpt_cli.core.options.exporting import ConvertOptions

_HEADS = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "Classification", "Detection", "Segmentation", "")
_OUTCOMES = ("exact", "warned", "refused", "WRONG")


def build(folder: Path, packages: list[str]) -> None:
    """For each type, one class with a head, and each class that has rules of its own."""
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    from hub_names.models import model_classes, quiet
    from hub_names.small import small_model, write_case

    quiet()
    ruled, built = _build_checkpoint_conversion_mapping(), {}
    for group in model_classes(packages):
        for model_class in sorted(group, key=lambda each: [each.__name__.endswith(end) for end in _HEADS].index(True)):
            model_type, name = model_class.config_class.model_type, model_class.__name__
            if not model_type or (built.setdefault(model_type, False) and name not in ruled):
                continue
            case = folder / f"{model_type}.{name}"
            shutil.rmtree(case, ignore_errors=True)
            try:
                if (model := small_model(model_class)) is not None:
                    write_case(model, case)
                    saved = _tensors(case / "saved")
                    state = {key: list(each.shape) for key, each in model.state_dict().items()}
                    is_mapped = any(state.get(key) != each["shape"] for key, each in saved.items())
                    (case / "case.json").write_text(json.dumps({"type": model_type, "is_mapped": is_mapped}))
                    built[model_type] = True
            except Exception as error:
                print(f"transformers cannot save {name}: {error!r:.150}", file=sys.stderr)
                shutil.rmtree(case, ignore_errors=True)
    (folder / "types.json").write_text(json.dumps(built))


def _tensors(folder: Path) -> dict[str, dict]:
    return {name: each for file in folder.glob("*.safetensors") for name, each in deserialize(file.read_bytes())}


def outcome(case: Path, with_base: bool) -> tuple[str, str]:
    options = ConvertOptions(base=case / "base" if with_base else None, no_fsync=True)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            warnings = convert(case / "run", f"{scratch}/out", options).warnings
        except CkptError as error:
            return "refused", error.message
        found, wanted = _tensors(Path(scratch, "out")), _tensors(case / "saved")
    wrong = sorted(name for name in found.keys() | wanted.keys() if found.get(name) != wanted.get(name))
    if warnings:
        return "warned", f"{len(wrong)} tensors differ; {warnings[0].message}"
    return ("WRONG", f"{len(wrong)} tensors, such as {wrong[0]} and {wrong[-1]}") if wrong else ("exact", "")


def difference(a: Path, b: Path) -> str | None:
    try:
        found = ckpt_cli.diff(a, b)
    except CkptError as error:
        return error.message
    return None if found.equal else found.verdict


def main(folder: Path, packages: list[str]) -> int:
    if packages or not (folder / "types.json").exists():
        build(folder, packages)
    worst: defaultdict[str, int] = defaultdict(int)
    mapped, cases, unequal = set(), sorted(folder.glob("*/case.json")), 0
    for file in cases:
        facts, case = json.loads(file.read_text()), file.parent
        mapped.update([facts["type"]] if facts["is_mapped"] else [])
        for with_base in (False, True):
            kind, detail = outcome(case, with_base)
            worst[facts["type"]] = max(worst[facts["type"]], _OUTCOMES.index(kind))
            if kind != "exact":
                print(f"{case.name}{' with --base' * with_base}: {kind}: {detail:.250}")
        for a, b in (("run", "saved"), ("saved", "run")):
            if found := difference(case / a, case / b):
                unequal += 1
                print(f"{case.name}: diff-state {a} {b}: {found:.200}")
    types = json.loads((folder / "types.json").read_text())
    print(f"\n{len(worst)} of {len(types.keys() | worst.keys())} types were built, as {len(cases)} classes.")
    for label, chosen in (("need a mapping", mapped), ("need none", worst.keys() - mapped)):
        print(f"{len(chosen)} {label}:")
        for rank, kind in enumerate(_OUTCOMES):
            names = sorted(each for each in chosen if worst[each] == rank)
            print(f"  {kind}: {len(names)}", *(names if rank else []))
    print(f"diff-state found the two namings unequal in {unequal} of {2 * len(cases)} comparisons.")
    return int(_OUTCOMES.index("WRONG") in worst.values())


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
