"""diffusers' and kohya's LoRA files. scripts/hub_names/other_libraries.py tries them with diffusers itself."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.cli import ckpt

MODULES = {
    "unet": ["mid_block.attentions.0.to_q", "mid_block.attentions.0.to_out.0"],
    "text_encoder": ["layers.0.q_proj"],
}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    base = tmp_path / "pipe"
    for part, modules in (MODULES | {"vae": ["conv"]}).items():
        (base / part).mkdir(parents=True)
        (base / part / "config.json").write_text(json.dumps({"_class_name": part}))
        save_file({f"{name}.weight": torch.randn(8, 8) for name in modules}, base / part / WEIGHTS)
    (base / "scheduler").mkdir()
    (base / "scheduler/scheduler_config.json").write_text("{}")
    (base / "notes.txt").write_text("private")
    (base / "model_index.json").write_text(
        json.dumps({name: ["diffusers", name] for name in [*MODULES, "vae", "scheduler"]})
    )
    return base


def write_lora(path, style):
    """Returns the update of each weight, by its part."""
    tensors, settings, updates = {}, {}, {part: {} for part in MODULES}
    for part, modules in MODULES.items():
        for index, module in enumerate(modules):
            rank, alpha = (2 + index, 1.0 + 4 * index) if style == "kohya" else (2, 16)
            down, up = torch.randn(rank, 8), torch.randn(8, rank)
            updates[part][f"{module}.weight"] = alpha / rank * up @ down
            if style == "kohya":
                stem = f"lora_{part.replace('text_encoder', 'te')}_{module.replace('.', '_')}"
                tensors |= {
                    f"{stem}.lora_down.weight": down,
                    f"{stem}.lora_up.weight": up,
                    f"{stem}.alpha": torch.tensor(alpha),
                }
            else:
                a, b = ("lora_A", "lora_B") if style == "diffusers" else ("lora.down", "lora.up")
                tensors |= {f"{part}.{module}.{a}.weight": down, f"{part}.{module}.{b}.weight": up}
        settings |= {f"{part}.r": 2, f"{part}.lora_alpha": 16, f"{part}.target_modules": modules}
    header = {"ss_network_dim": "2"} if style == "kohya" else {"lora_adapter_metadata": json.dumps(settings)}
    save_file(tensors, path, header)
    return updates


@pytest.mark.parametrize("style", ["diffusers", "down-up", "kohya"])
def test_it_is_described_merged_and_not_averaged(style, pipeline, tmp_path):
    updates = write_lora(lora := tmp_path / "style.safetensors", style)
    adapters = ckpt("inspect", lora, "--json").expect(0).json["adapters"]
    assert {each["name"]: each["layers"] for each in adapters} == {"unet": 2, "text_encoder": 1}
    assert {(each["rank"], each["alpha"]) for each in adapters if each["layers"] == 1} == {
        (2, 1 if style == "kohya" else 16)
    }

    def assert_merged(folder, part):
        before = load_file(pipeline / part / WEIGHTS)
        wanted = {name: each + updates.get(part, {}).get(name, 0) for name, each in before.items()}
        torch.testing.assert_close(load_file(folder / WEIGHTS), wanted)

    for flags in ([], ["--force"]):
        ckpt("export", lora, tmp_path / "whole", "--base", pipeline, "--strict", *flags).expect(0)
        for part in [*MODULES, "vae"]:
            assert_merged(tmp_path / "whole" / part, part)
        files = {str(each.relative_to(tmp_path / "whole")) for each in (tmp_path / "whole").rglob("*.*")}
        assert files == {str(each.relative_to(pipeline)) for each in pipeline.rglob("*.*")} - {"notes.txt"}
    one = ("export", lora, tmp_path / "one", "--base", pipeline / "unet", "--json")
    assert ckpt(*one).expect(2).kinds("error") == ["ambiguous-key"]
    ckpt(*one, "--adapter", "unet").expect(0)
    assert_merged(tmp_path / "one", "unet")
    write_lora(other := tmp_path / "other.safetensors", style)
    mean = ckpt("average", lora, other, "-o", tmp_path / "mean.safetensors", "--json").expect(2)
    assert set(mean.kinds("error")) == {"not-averageable"}


@pytest.mark.parametrize("style", ["diffusers", "kohya"])
def test_a_conversion_keeps_the_header(style, tmp_path):
    write_lora(lora := tmp_path / "style.safetensors", style)
    ckpt("convert-zero", lora, tmp_path / "half.safetensors", "--dtype", "fp16").expect(0)
    with safe_open(lora, "pt") as before, safe_open(tmp_path / "half.safetensors", "pt") as after:
        assert before.metadata().items() <= after.metadata().items()
    assert ckpt("convert-zero", lora, tmp_path / "style.pt").code == (0 if style == "kohya" else 2)


def test_what_a_merge_cannot_use_is_refused(pipeline, tmp_path):
    write_lora(lora := tmp_path / "style.safetensors", "kohya")
    tensors = load_file(lora)
    for name in ("lora_unet_mid_block_attentions_0_to_q.dora_scale", "lora_unet_input_blocks_4.lora_up.weight"):
        save_file(tensors | {name: torch.rand(8, 1)}, lora)
        ckpt("export", lora, tmp_path / "out", "--base", pipeline).expect(2)
        assert not (tmp_path / "out").exists()
