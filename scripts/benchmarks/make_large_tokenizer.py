"""Write a config and a tokenizer of Qwen's kind and size beside a checkpoint of make_large_checkpoint.py."""

import argparse
import json
import random
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_of(size: int) -> tokenizers.Tokenizer:
    rng, pieces, merges = random.Random(0), sorted(pre_tokenizers.ByteLevel.alphabet()), []
    vocab = {piece: index for index, piece in enumerate(pieces)}
    while len(pieces) < size - 1:
        left, right = rng.choice(pieces), rng.choice(pieces[:2000])
        if len(left + right) < 10 and left + right not in vocab:
            vocab[left + right] = len(pieces)
            pieces.append(left + right)
            merges.append((left, right))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    split = pre_tokenizers.Split(tokenizers.Regex(_SPLIT), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for flag in ("--hidden", "--layers", "--vocab"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    tokenizer_of(args.vocab).save(str(args.out / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (args.out / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": args.vocab}
    config |= {"hidden_size": args.hidden, "intermediate_size": args.hidden * 11 // 4, "num_hidden_layers": args.layers}
    config |= {"num_attention_heads": args.hidden // 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
    (args.out / "config.json").write_text(json.dumps(config))
