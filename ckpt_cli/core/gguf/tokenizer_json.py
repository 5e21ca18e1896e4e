"""`tokenizer.json`. It is recognised by all the steps that it takes, so its vocabulary and added tokens may be any."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.gguf.vocabulary import SPACE, AddedToken, Vocabulary, unknown_tokenizer
from ckpt_cli.core.io.location import Location

Step = tuple[Any, ...]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_WORDS, _MARKS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"), r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_WORDS, r"\p{N}", _MARKS, _SPACES])
_GPT4O = "|".join([*(f"{word}{_CONTRACTION}?" for word in _WORDS), r"\p{N}{1,3}", _MARKS, _SPACES])
_BYTES, _GPT2 = ("ByteLevel", False, False), ("ByteLevel", False, True)

PRE_TOKENIZERS: Mapping[tuple[tuple[Step, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((("Digits", True), _GPT2), False): "smollm",
    ((("Split", _LLAMA3), _BYTES), True): "llama-bpe",
    ((("Split", _LLAMA3), _BYTES), False): "dbrx",
    ((("Split", _QWEN2), _BYTES), False): "qwen2",
    ((("Split", _QWEN35), _BYTES), False): "qwen35",
    ((("Split", _TEKKEN), _BYTES), True): "tekken",
    ((("Split", _GPT4O), _BYTES), False): "gpt-4o",
}
"""By its steps and `ignore_merges`: the name under which llama.cpp has the same compiled in."""
_REPLACE = ("Replace", " ", SPACE)
_SPACE_PREFIXES: Mapping[tuple[Step, ...], str] = {
    (("Prepend", SPACE), _REPLACE): "always",
    (_REPLACE,): "never",
    (_REPLACE, ("SplitAtSpaces",)): "never",  # Gemma's. No space is left to split at
    **{(("Metaspace", SPACE, scheme, False),): scheme for scheme in ("always", "first", "never")},
}
BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def read_tokenizer_json(location: Location) -> Vocabulary:
    saved = parse_json(location.read_whole(), location, "content")
    model = saved["model"]
    if model.get("type", "BPE") != "BPE":
        raise unknown_tokenizer(location, f"its model is {model['type']!s:.40}, and not BPE")
    if not model.get("merges"):
        raise unknown_tokenizer(location, "it has no merges")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise unknown_tokenizer(location, f"its model has a {key}")
    vocabulary = Vocabulary(location, {index: piece for piece, index in model["vocab"].items()})
    vocabulary.added = {token["id"]: AddedToken.of(token) for token in saved.get("added_tokens") or ()}
    vocabulary.around = _around(saved.get("post_processor"), location)
    if model.get("unk_token") in model["vocab"]:
        vocabulary.named["unk"] = model["vocab"][model["unk_token"]]
    normalizers, splits = _steps(saved.get("normalizer")), _steps(saved.get("pre_tokenizer"))
    ignores_merges = bool(model.get("ignore_merges"))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.pop("merges")]
    pre, prefix = PRE_TOKENIZERS.get((splits, ignores_merges)), _SPACE_PREFIXES.get((*normalizers, *splits))
    # llama.cpp skips Qwen's NFC, which changes no text that is in that form already.
    if pre and (not normalizers or (normalizers == (("NFC",),) and pre.startswith("qwen"))):
        vocabulary.pre, vocabulary.merges = pre, merges
    elif prefix and model.get("byte_fallback") and not ignores_merges:
        vocabulary.space_prefix, vocabulary.normalizes_spaces = prefix, bool(normalizers)
        vocabulary.scores = _scores(merges)
        vocabulary.types = {model["vocab"][each]: TokenType.BYTE for each in BYTE_PIECES & model["vocab"].keys()}
    else:
        steps = json.dumps([*normalizers, *splits], ensure_ascii=False)
        flags = f"ignore_merges {ignores_merges}, and byte_fallback {bool(model.get('byte_fallback'))}"
        raise unknown_tokenizer(location, f"llama.cpp has none with the steps {steps:.300}, {flags}")
    return vocabulary


def _scores(merges: Sequence[str]) -> dict[str, float]:
    """llama.cpp joins the pair whose piece scores highest, so a piece scores by the first merge that makes it."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        scores.setdefault(merge.replace(" ", "", 1), float(-rank))
    return scores


def _steps(saved: Mapping[str, Any] | None) -> tuple[Step, ...]:
    """A normalizer or a pre-tokenizer, with only the fields that change ids."""
    if saved is None:
        return ()
    kind = saved["type"]
    if kind == "Sequence":
        return tuple(step for inner in saved.get("normalizers", saved.get("pretokenizers")) for step in _steps(inner))
    if kind == "ByteLevel":
        return ((kind, saved.get("add_prefix_space", True), saved.get("use_regex", True)),)
    if kind == "Digits":
        return ((kind, saved.get("individual_digits")),)
    if kind == "Prepend":
        return ((kind, saved["prepend"]),)
    if kind == "Replace":
        return ((kind, saved["pattern"].get("String"), saved["content"]),)
    if kind == "Metaspace":
        scheme = saved.get("prepend_scheme", "always") if saved.get("add_prefix_space", True) else "never"
        return ((kind, saved["replacement"], scheme, saved.get("split", True)),)
    if kind == "Split" and saved["pattern"] == {"String": " "} and not saved.get("invert"):
        return (("SplitAtSpaces",),)
    # The known expressions match all of a text, so keeping only their matches is the same as isolating them.
    if kind == "Split" and (saved["behavior"], bool(saved.get("invert"))) in (("Isolated", False), ("Removed", True)):
        return ((kind, saved["pattern"].get("Regex")),)
    return ((kind,),)


def _around(processor: Mapping[str, Any] | None, location: Location) -> tuple[list[int], list[int]]:
    before: list[int] = []
    after: list[int] = []
    if processor is None or processor["type"] == "ByteLevel":
        return before, after
    if processor["type"] == "Sequence":
        for inner in processor["processors"]:
            first, last = _around(inner, location)
            before, after = first + before, after + last
        return before, after
    if processor["type"] != "TemplateProcessing":
        raise unknown_tokenizer(location, f"its post-processor is {processor['type']!s:.40}")
    side = before
    for part in processor["single"]:
        if "Sequence" in part:
            side = after
        else:
            side += processor["special_tokens"][part["SpecialToken"]["id"]]["ids"]
    return before, after
