"""What a tensor's name says: its layer, the wrappers around it, and whether it is an embedding or a head."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable

INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
"""A part of a name that is only a number, such as a layer's."""

WRAPPERS = {
    "module": "data-parallel",
    "_forward_module": "lightning",
    "_orig_mod": "torch",
    "base_model.model": "peft",
    "_checkpoint_wrapped_module": "torch",
    "_fsdp_wrapped_module": "torch",
    "_offload_wrapped_module": "torch",
    "base_layer": "peft",
}
"""What wrappers put into names, outermost first, and whose each is."""
_DEEPEST_PREFIX = 6

LM_HEAD = "lm_head.weight"
EMBEDDING = re.compile(
    r"(?<![^.])(wte|embed_tokens|embed_in|word_embeddings?|tok_embeddings|tokens_embed|shared"
    r"|(backbone|model|rwkv|transformer)\.embeddings|transformer\.w)\.weight$"
)
"""The weight of a token embedding."""
_OUTPUT_LAYER = re.compile(
    r"(?<![^.])((lm_head|predictions)(\.decoder)?|embed_out|vocab_projector|generator_lm_head|lm_loss|pred_layer\.proj)"
    r"\.(weight|bias)$|^(proj_out|output_projection)\.weight$|^decoder\.(weight|bias)$|final_logits_bias$"
)
_LOOKUP_WORDS = ("emb", "wte", "wpe", "relative_attention_bias")
_HEAD = re.compile(r"head|classif|^(score|cls|fc|qa_outputs|pooler|output|logits|vocab_\w+|\w*_predictions)$")


def wrapper_pattern(*owners: str) -> re.Pattern[str]:
    """Matches the wrappers of these owners at any depth, each with its dot."""
    wrappers = [re.escape(wrapper) for wrapper, owner in WRAPPERS.items() if owner in owners]
    return re.compile(rf"(?<![^.])(?:{'|'.join(wrappers)})\.")


_ANY_WRAPPER = wrapper_pattern(*WRAPPERS.values())
_TORCH_WRAPPER = wrapper_pattern("torch")


def without_wrappers(name: str) -> str:
    return _ANY_WRAPPER.sub("", name)


def without_torch_wrappers(name: str) -> str:
    """The name without what torch.compile, FSDP and activation checkpointing put into it."""
    return _TORCH_WRAPPER.sub("", name)


def find_prefixes(
    names: Iterable[str], is_known: Callable[[str], bool], deepest: int = _DEEPEST_PREFIX
) -> Counter[str]:
    """For each prefix of up to `deepest` parts: how many of `names` are known once it is taken off.

    A prefix ends in a dot. The empty prefix counts the names that are known as they stand.
    """
    counts: Counter[str] = Counter()
    for name in names:
        start = 0
        for _ in range(deepest + 1):
            if is_known(name[start:]):
                counts[name[:start]] += 1
            start = name.find(".", start) + 1
            if not start:
                break
    return counts


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_vocabulary(name: str) -> bool:
    """Whether the tensor has a row for each token."""
    return bool(EMBEDDING.search(name) or _OUTPUT_LAYER.search(name))


def may_be_lookup_table(name: str) -> bool:
    """Whether a word in the name suggests an embedding of any kind. It is a reason for doubt, and proves nothing."""
    return any(word in name for word in _LOOKUP_WORDS)


def is_head(name: str) -> bool:
    parts = name.split(".")[:-1]
    return any(map(_HEAD.search, parts[:1] if INDEX.search(name) else [*parts[:2], *parts[-1:]]))
