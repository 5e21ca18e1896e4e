"""Exports small models of Whisper, sentence-transformers, timm and diffusers, and compares their outputs.

    pip install --target MORE diffusers sentence-transformers timm
    PYTHONPATH=scripts:MORE python -m hub_names.other_libraries FOLDER

Each model has random weights, and is changed as training would change it. Nothing is downloaded.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

from hub_names.end_to_end import WITHOUT_TORCH

Outputs = Iterator[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]]
"""A label, and the outputs before training, after it, and of the export."""
_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def export(*arguments: object) -> None:
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "export", *arguments, "--strict", "--quiet"], check=True)


def shake(model: torch.nn.Module) -> None:
    for each in model.parameters():
        each.add_(0.1 * torch.randn_like(each) * each.requires_grad)


def whisper(folder: Path) -> Outputs:
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sides = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=10, **sides)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder / "base")
    inputs = {"input_features": torch.randn(1, 80, 20), "decoder_input_ids": torch.tensor([[5, 6, 7]])}
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder / "base")
    before = model(**inputs).logits
    shake(live := peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).eval())
    live.save_pretrained(folder / "run")
    export(folder / "run", folder / "out")
    exported = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder / "out")
    yield "Whisper with LoRA", before, live(**inputs).logits, exported(**inputs).logits


def sentences(folder: Path) -> Outputs:
    from sentence_transformers import SentenceTransformer, models

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **_BERT)).save_pretrained(folder / "bert")
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder / "bert")
    modules = [models.Transformer(str(folder / "bert")), models.Pooling(16), models.Dense(16, 4)]
    live = SentenceTransformer(modules=modules, device="cpu")
    live.save(str(folder / "base"), create_model_card=False)
    before = live.encode(["a cat"], convert_to_tensor=True)
    shake(live)
    live.save(str(folder / "run/checkpoint-1"), create_model_card=False)
    torch.save(live.state_dict(), folder / "state.pt")
    for label, source, flags in (
        ("its folder", "run", []),
        ("its state dict", "state.pt", ["--base", folder / "base"]),
    ):
        export(folder / source, out := folder / f"from-{source}-out", *flags)
        outputs = (each.encode(["a cat"], convert_to_tensor=True) for each in (live, SentenceTransformer(str(out))))
        yield f"sentence-transformers with a Dense layer, from {label}", before, *outputs


def timm_head(folder: Path) -> Outputs:
    import timm

    live, pixels = timm.create_model("test_resnet", num_classes=10).eval(), torch.randn(1, 3, 32, 32)
    timm.models.save_for_hf(live, folder / "base", {"label_names": list("abcdefghij")}, safe_serialization=True)
    before = live(pixels)[:, :3]
    live.reset_classifier(3)
    shake(live)
    torch.save({"state_dict": live.state_dict(), "epoch": 1}, folder / "last.pth")
    export(folder / "last.pth", folder / "out", "--base", folder / "base")
    exported = timm.create_model(f"local-dir:{folder / 'out'}", pretrained=True).eval()
    yield "timm with a new head", before, live(pixels), exported(pixels)


def images(folder: Path) -> Outputs:
    import diffusers
    from diffusers.utils import convert_state_dict_to_kohya

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(8, **blocks, **sizes, cross_attention_dim=16, attention_head_dim=2)
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=9, eos_token_id=2, bos_token_id=1, **_BERT)
    )
    tokenizer = transformers.CLIPTokenizer({"<|startoftext|>": 1, "<|endoftext|>": 2, "a</w>": 0}, [])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers.AutoencoderKL(**sizes), text, tokenizer, unet, scheduler, None, None
    live, noise = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False), torch.randn(1, 4, 8, 8)
    live.save_pretrained(folder / "base")

    def picture(pipeline: diffusers.DiffusionPipeline) -> torch.Tensor:
        prompt = pipeline.text_encoder.eval()(torch.tensor([[1, 0, 2]]))[0]
        return pipeline.vae.decode(pipeline.unet.eval()(noise, 5, prompt).sample).sample

    before, saved, kohya = picture(live), {}, {}
    for name, targets in (("unet", ["to_q", "to_k", "to_out.0", "conv1"]), ("text_encoder", ["q_proj", "v_proj"])):
        config, part = peft.LoraConfig(r=2, lora_alpha=8, target_modules=targets), getattr(live, name)
        part.requires_grad_(False).add_adapter(config)
        shake(part)
        layers = peft.get_peft_model_state_dict(part)
        saved |= {f"{name}_lora_layers": layers, f"{name}_lora_adapter_metadata": config.to_dict()}
        kohya |= convert_state_dict_to_kohya({f"{name}.{key}": each.clone() for key, each in layers.items()})
    live.save_lora_weights(folder / "diffusers", **saved)
    alphas = {key: torch.tensor(8.0) for key in kohya if key.endswith(".alpha")}
    save_file(kohya | alphas, folder / "kohya.safetensors", {"ss_network_dim": json.dumps(2)})
    for source in ("diffusers", "kohya.safetensors"):
        export(folder / source, out := folder / f"from-{source}-out", "--base", folder / "base")
        exported = diffusers.DiffusionPipeline.from_pretrained(out)
        yield f"a pipeline with LoRA, from {source}", before, picture(live), picture(exported)


@torch.no_grad()
def main(root: Path, names: list[str]) -> int:
    failures = 0
    for trial in (whisper, sentences, timm_head, images):
        if names and trial.__name__ not in names:
            continue
        torch.manual_seed(0)
        (root / trial.__name__).mkdir(parents=True)
        for label, before, live, exported in trial(root / trial.__name__):
            gap, moved = (float((each - live).abs().max()) for each in (exported, before))
            print(f"{label}: off by {gap:.2g}, trained by {moved:.2g}", flush=True)
            failures += not gap < 1e-4 < moved
    return failures


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
