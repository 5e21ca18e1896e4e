"""Tiny models of each family that is written as GGUF, and real tokenizers of each kind, trained on the spot."""

import io
import json
import random
from functools import cache
from pathlib import Path

import gguf
import peft
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from support.cli import ckpt

ROWS = 704
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SPECIAL, ADDED = ["<|im_start|>", "<|im_end|>"], ["<tool>", "🦙", "two words"]
_TEXT = """the quick brown fox jumps over lazy dogs and Hello WORLD camelCase it's I'll we've DON'T naïve café
über Straße привет мир 你好 世界 こんにちは مرحبا 😀 🚀✨ 1 22 333 4444 3.14159 2026-12-31 $5 50% a/b
def f(x): return x**2 {} [0] <div> -> ... !!! ? , ; # @user https://example.org/a?b=c snake_case"""
_GAPS = (" ", " ", " ", " ", " ", "", "  ", "    ", "\t", "\n", "\n\n", " \n ", "\r\n", ", ")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_END = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _END
EXPRESSIONS = {
    "llama-bpe": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX,
    "qwen35": transformers.models.qwen3_5.tokenization_qwen3_5.PRETOKENIZE_REGEX,
    "tekken": "|".join(_CASED) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _END,
    "gpt-4o": "".join(f"{each}{_CONTRACTION}?|" for each in _CASED) + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _END,
}
BYTE_LEVEL = ["gpt-2", "smollm", *EXPRESSIONS]
SENTENCEPIECE = ["llama-spm", "metaspace", "gemma", "phi-3", "model-only"]

_SIZES = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": None}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL = {"rope_theta": 5e3, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "rope_theta": 5e3}
_LONGROPE |= {"short_factor": [1, 1.1, 1.2, 1.4, 1.6, 2], "long_factor": [1, 2, 3, 5, 8, 13]}
MODELS = {
    "llama": ("llama", "llama-spm", {}),
    "llama-biases": ("llama", "gpt-2", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-linear": ("llama", "model-only", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": _LLAMA3_ROPE | _ORIGINAL}),
    "smollm": ("llama", "smollm", {"tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", "metaspace", {"num_local_experts": 12, "num_experts_per_tok": 3}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", "qwen35", {"head_dim": 32, "rope_parameters": _YARN | {"attention_factor": 1.5}}),
    "qwen3-moe": (
        "qwen3_moe",
        "qwen2",
        {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "phi3": ("phi3", "phi-3", {}),
    "phi3-longrope": ("phi3", "gpt-4o", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 16}),
    "phi4": ("phi3", "dbrx", {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", "gemma", _GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0}),
    "gemma3": ("gemma3_text", "gemma", _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE}),
    "gemma3-vision": ("gemma3", "gemma", _GEMMA | {"num_hidden_layers": 6}),
}
"""Each with its model type, its kind of tokenizer and its settings."""


def lines(count, seed=0, more=()):
    rng, words = random.Random(seed), [*_TEXT.split(), *more]
    return [
        "".join(rng.choice(_GAPS) + rng.choice(words) for _ in range(rng.randint(1, 12))) + rng.choice(("", "", " "))
        for _ in range(count)
    ]


def _byte_level(kind):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in EXPRESSIONS)
    if kind in EXPRESSIONS:
        split = pre_tokenizers.Split(tokenizers.Regex(EXPRESSIONS[kind]), "isolated")
        last = pre_tokenizers.Sequence([split, last])
    elif kind == "smollm":
        last = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), last])
    tokenizer.pre_tokenizer, tokenizer.decoder = last, tokenizers.decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(lines(300, seed=1), trainer)
    return tokenizer


@cache
def sentencepiece_model():
    """With the settings of Llama 2's."""
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines(300, seed=1)),
        model_writer=out,
        model_type="bpe",
        vocab_size=680,
        byte_fallback=True,
        character_coverage=0.98,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return out.getvalue()


def _from_sentencepiece(kind):
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {model.id_to_piece(index): index for index in range(len(model))}
    scores = {piece: model.get_score(index) for piece, index in vocab.items()}
    merges = transformers.tokenization_utils_base.generate_merges(vocab, scores)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    elif kind == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in ("▁▁", "\n\n")])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@cache
def tokenizer_of(kind):
    tokenizer = _byte_level(kind) if kind in BYTE_LEVEL else _from_sentencepiece(kind)

    def token(text):
        is_stripping = kind == "phi-3" and text not in ("<unk>", "<s>", "<|endoftext|>")
        return tokenizers.AddedToken(text, rstrip=is_stripping, normalized=False)

    tokenizer.add_special_tokens([token(each) for each in ("<unk>", "<s>", "</s>", "<|endoftext|>", *SPECIAL)])
    tokenizer.add_tokens([token(each) for each in ADDED])
    if kind in ("llama-bpe", *SENTENCEPIECE):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **named)


def save_tokenizer(kind, folder):
    """`model-only` is as transformers 4 saved a slow tokenizer."""
    tokenizer = tokenizer_of(kind)
    if kind != "model-only":
        tokenizer.save_pretrained(folder)
        return
    added = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    settings = {"added_tokens_decoder": added, "add_bos_token": True, "chat_template": TEMPLATE}
    Path(folder, "tokenizer.model").write_bytes(sentencepiece_model())
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings | tokenizer.special_tokens_map))


def randomized(model, wanted="", deviation=0.2):
    """Large weights, so that a mistake shows in the logits."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if wanted in name:
                parameter.copy_(torch.randn_like(parameter) * deviation + (parameter if "norm" in name else 0))
    return model.eval()


def build(name, **more):
    model_type, _, settings = MODELS[name]
    settings = json.loads(json.dumps(_SIZES | {"bos_token_id": 1, "eos_token_id": 2} | settings | more))
    torch.manual_seed(0)
    if model_type == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(text_config=settings, vision_config=vision, mm_tokens_per_image=4)
    else:
        config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save(name, folder, **more):
    model = build(name, **more)
    model.save_pretrained(folder)
    save_tokenizer(MODELS[name][1], folder)
    return model


def save_adapter(model, folder, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = randomized(peft.get_peft_model(model, config), "lora_", 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


ADAPTERS = {
    "plain": ("llama", {}),
    "rslora": ("llama3", {"use_rslora": True}),
    "patterns": (
        "qwen3",
        {"rank_pattern": {"q_proj": 8, "down_proj": 2}, "alpha_pattern": {"k_proj": 20}},
    ),
    "rslora-patterns": ("phi3", {"use_rslora": True, "rank_pattern": {"qkv_proj": 8}, "alpha_pattern": {"o_proj": 2}}),
    "embedding": ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "attention-of-experts": ("mixtral", {"target_modules": ["q_proj", "k_proj"]}),
    "gemma": ("gemma3-vision", {"target_modules": r".*language_model.*_proj"}),
}
"""Each with its base, and its settings."""


def export(source="model", out="model.gguf", *flags):
    return ckpt("export", source, out, "--json", "--no-fsync", *flags)


def read(path="model.gguf"):
    """Its metadata and its tensors, by the gguf package's own reader."""
    reader = gguf.GGUFReader(path)
    return {key: field.contents() for key, field in reader.fields.items()}, {each.name: each for each in reader.tensors}


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))
