"""GGUF files that the gguf package wrote, whole and damaged."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import ckpt_cli
from support.cli import ckpt
from support.gguf_models import export, save
from support.refusals import edit_json, edit_weights

Type = gguf.GGMLQuantizationType
VALUES = np.random.default_rng(0).standard_normal((3, 256)).astype(np.float32)


def write(tensors, path="file.gguf", alignment=None):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(7)
    writer.add_bos_token_id(3)
    writer.add_token_list([str(each) for each in range(100)])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


@pytest.mark.parametrize("alignment", [None, 256])
def test_types_metadata_and_values(alignment):
    kinds = (Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)
    tensors = {kind.name: (gguf.quantize(VALUES, kind), kind) for kind in kinds}
    tensors["Q4_K"] = np.random.default_rng(0).integers(0, 60, (3, 144), np.uint8), Type.Q4_K
    path = write(tensors, alignment=alignment)
    found = ckpt("inspect", path, "--json", "--verify", "--stats").expect(0).json
    assert found["layout"] == "gguf"
    assert found["bytes"]["weights"] == sum(data.nbytes for data, _ in tensors.values())
    assert [each["dtype"] for each in found["tensors"]] == ["float32", "float16", "bfloat16", "q8_0", "q4_0", "q4_k"]
    assert found["client_state"]["llama.block_count"] == 7
    assert found["client_state"]["tokenizer.ggml.bos_token_id"] == 3
    assert found["client_state"]["tokenizer.ggml.tokens"].startswith("100 values")
    shown = ckpt("inspect", path).expect(0).out
    assert all(word in shown for word in ("GGUF file", "q8_0", "Metadata", "llama.block_count"))
    checkpoint = ckpt_cli.open_checkpoint(path)
    for name, (data, kind) in tensors.items():
        assert np.array_equal(checkpoint.read(name), gguf.dequantize(data, kind))


def test_a_count_of_tensors_that_looks_like_a_safetensors_header():
    path = write({f"t{index}": (VALUES, Type.F32) for index in range(ord("{"))})
    assert len(ckpt_cli.open_checkpoint(path).tensors) == 123


def patched(path, after, skip, form, value):
    """Overwrites the number that lies `skip` bytes behind the text `after`."""
    raw = bytearray(path.read_bytes())
    struct.pack_into(form, raw, raw.index(after) + len(after) + skip, value)
    path.write_bytes(raw)


@pytest.mark.parametrize("is_newer", [False, True])
def test_a_type_that_cannot_be_decoded_never_counts_as_equal(is_newer):
    path = write({"coded": (np.zeros((1, 292), np.uint8), Type.Q8_K), "plain": (VALUES, Type.F32)})
    if is_newer:
        patched(path, b"coded", 20, "<I", 999)
    found = ckpt("diff-state", path, path, "--json", "--allow-rounding").expect(1).json
    assert (found["compared"], [each["name"] for each in found["not_compared"]]) == (1, ["coded"])
    assert ("999" if is_newer else "Q8_K") in ckpt("inspect", path, "--json").expect(0).json["missing"][0]["reason"]


@pytest.mark.parametrize(
    ("patch", "kind"),
    [
        ((b"GGUF", 0, "<I", 1), "unknown-format"),
        ((b"GGUF", 0, ">I", 3), "big-endian"),
        ((b"GGUF", 4, "<Q", 2**40), "limit"),
        ((b"GGUF", 12, "<Q", 2**40), "limit"),
        ((b"GGUF", 20, "<Q", 2**60), "truncated"),
        ((b"ggml.tokens", 8, "<Q", 2**50), "limit"),
        ((b"block_count", 0, "<I", 77), "corrupt"),
        ((b"first", 0, "<I", 9), "corrupt"),
        ((b"first", 4, "<Q", 250), "corrupt"),
        ((b"first", 12, "<Q", 2**50), "truncated"),
        ((b"other", 24, "<Q", 0), "corrupt"),
        ((b"other", -5, "5s", b"first"), "corrupt"),
    ],
)
def test_a_damaged_header(patch, kind):
    path = write({"first": (gguf.quantize(VALUES, Type.Q8_0), Type.Q8_0), "other": (VALUES, Type.F32)})
    patched(path, *patch)
    assert ckpt("diff-state", path, path, "--json").expect(2).kinds("error") == [kind]


@pytest.mark.parametrize(("change", "kind"), [(lambda raw: raw[:-40], "truncated"), (lambda raw: raw * 2, "corrupt")])
def test_a_file_of_another_size(change, kind):
    path = write({"first": (VALUES, Type.F32)})
    path.write_bytes(change(path.read_bytes()))
    assert ckpt("inspect", path, "--json").expect(1).kinds("problems") == [kind]


@pytest.mark.parametrize("name", ["llama3", "mixtral", "gemma3"])
def test_a_comparison_sees_one_changed_value_with_or_without_a_config(name):
    save(name, "model")
    export("model", "model.gguf", "--quantize", "q8_0").expect(0)
    Path("model/config.json").rename("config.txt")
    ckpt("diff-state", "model", "model.gguf", "--allow-rounding").expect(0)
    Path("config.txt").rename("model/config.json")

    def change(state):
        state["model.layers.1.self_attn.k_proj.weight"][3, 3] += 0.1
        return state

    edit_weights("model/model.safetensors", change)
    found = ckpt("diff-state", "model", "model.gguf", "--allow-rounding", "--json").expect(1).json
    assert [each["name"] for each in found["changed"]] == ["blk.1.attn_k.weight"]


def test_rows_that_were_permuted_for_other_heads_differ():
    save("llama", "model")
    export().expect(0)
    edit_json("model/config.json", num_attention_heads=2, num_key_value_heads=1, head_dim=32)
    ckpt("diff-state", "model", "model.gguf").expect(1)


def test_a_gguf_file_does_not_become_a_model_again():
    save("llama", "model")
    export().expect(0)
    for out in ("folder", "again.gguf"):
        assert export("model.gguf", out).expect(2).kinds("error") == ["unmapped"]
    export("model.gguf", "plain.safetensors").expect(0)
    ckpt("diff-state", "model.gguf", "plain.safetensors").expect(0)


def test_a_comparison_names_quantized_types():
    coded = gguf.quantize(VALUES, Type.Q4_0), Type.Q4_0
    a = write({"both": (VALUES, Type.F32)}, "a.gguf")
    b = write({"both": coded, "own": (gguf.quantize(VALUES, Type.Q8_0), Type.Q8_0)}, "b.gguf")
    found = ckpt("diff-state", a, b, "--json").expect(1).json
    assert [(each["a"], each["b"]) for each in found["dtype_mismatch"]] == [("float32", "q4_0")]
    assert [each["dtype"] for each in found["only_in_b"]] == ["q8_0"]
    for flags, code in (([], 1), (["--atol", "1"], 0)):
        ckpt("diff-state", a, b, "--include", "both", "--allow-rounding", *flags).expect(code)


def test_rounding_to_q8_0_is_allowed_between_two_files():
    plain = write({"t": (VALUES, Type.F32)}, "plain.gguf")
    for values, code in ((VALUES, 0), (VALUES * 1.01, 1)):
        coded = write({"t": (gguf.quantize(values, Type.Q8_0), Type.Q8_0)})
        ckpt("diff-state", plain, coded).expect(1)
        ckpt("diff-state", plain, coded, "--allow-rounding").expect(code)
        ckpt("diff-state", coded, plain, "--allow-rounding").expect(code)


def test_a_file_without_an_architecture_is_named_as_the_reason():
    save("llama", "model")
    path = write({"t": (VALUES, Type.F32)})
    patched(path, b"general.architectur", 0, "c", b"x")
    assert ckpt("diff-state", "model", path, "--json").expect(1).says("names no architecture")
