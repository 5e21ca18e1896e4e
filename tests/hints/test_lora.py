"""From a merge that is refused, through `load-mismatch`, to one that is right."""

import shutil

from safetensors.torch import load_file, save_file

from support import corpus
from support.cli import ckpt
from support.hints import follows, pasted, words


@follows("merge:_misfit_error")
def test_rename_makes_the_adapter_fit(folder):
    base, good = shutil.copytree(corpus.CORPUS / "lora" / "llama" / "base", folder / "base"), folder / "good"
    shutil.copytree(corpus.CORPUS / "lora" / "llama" / "z2" / "lean", good, ignore=shutil.ignore_patterns("[gl]*"))
    weights = load_file(good / "adapter_model.safetensors")
    other = shutil.copytree(good, folder / "other")
    renamed = {name.replace(".model.model.", ".model.model.text_model."): each for name, each in weights.items()}
    save_file(renamed, other / "adapter_model.safetensors")

    def merge(source, out, *flags):
        return ckpt("convert-zero", source, folder / out, "--merge-lora", "--base", base, "--json", *flags)

    report = pasted(merge(other, "x").expect(2).json["error"]["hint"], "--json").expect(1).json
    merge(other, "found.safetensors", *words(report["suggested_renames"][0]["flag"])).expect(0)
    merge(good, "wanted.safetensors").expect(0)
    corpus.assert_same_bits(load_file(folder / "found.safetensors"), load_file(folder / "wanted.safetensors"))
