"""Fill in "stock" in case.json: python record_stock.py CASE_FOLDER...

It is what the installed DeepSpeed's get_fp32_state_dict_from_zero_checkpoint gives for the case's
path, against expected.safetensors. This never changes what is expected.
"""

import contextlib
import io
import json
import os
import pathlib
import sys

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file


def some(keys):
    return ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def verdict(path, expected):
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            got = get_fp32_state_dict_from_zero_checkpoint(path)
    except Exception as error:
        message = str(error).splitlines()[0].split(" on <module")[0].replace(os.getcwd() + os.sep, "")
        return f"fails: {type(error).__name__}: {message}"
    faults = []
    for prefix in ("_forward_module.", "module."):
        if all(k.startswith(prefix) for k in got) and not set(got) & set(expected):
            got = {k[len(prefix) :]: v for k, v in got.items()}
            faults.append(f"every key keeps the prefix {prefix}")
    got = {k: v.float() if v.is_floating_point() else v for k, v in got.items()}
    both = set(got) & set(expected)
    shapes = {k for k in both if got[k].shape != expected[k].shape}
    dtypes = {k for k in both - shapes if got[k].dtype != expected[k].dtype}
    values = {k for k in both - shapes - dtypes if not torch.equal(got[k], expected[k])}
    for fault, keys in (
        ("missing", set(expected) - both),
        ("extra", set(got) - both),
        ("shape of", shapes),
        ("dtype of", dtypes),
        ("values of", values),
    ):
        if keys:
            faults.append(f"{fault} {some(keys)}")
    return "wrong: " + "; ".join(faults) if faults else "exact"


def main():
    for folder in [pathlib.Path(argument).resolve() for argument in sys.argv[1:]]:
        os.chdir(folder)
        case = json.loads(pathlib.Path("case.json").read_text())
        if case["deepspeed"]:
            expected = load_file("expected.safetensors")
            case["stock"] = verdict(case["path"], expected)
            if "output-dir" in case["features"]:
                newest = f"{case['path']}/checkpoint-{case['global_steps']}"
                case["stock"] += f" (given {newest}: {verdict(newest, expected)})"
            if "unimportable-class" in case["features"]:
                globals()["DataSettings"] = type("DataSettings", (), {})
                case["stock"] += f" (with that class defined: {verdict(case['path'], expected)})"
                del globals()["DataSettings"]
            pathlib.Path("case.json").write_text(json.dumps(case, indent=1) + "\n")
        print(f"{folder.name}: {case['stock']}")


if __name__ == "__main__":
    main()
