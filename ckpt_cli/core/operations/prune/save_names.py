"""What a checkpoint's name says: which series it is of, whether it is a step of that, and how well it scored."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckpt_cli.core.numbering import fields_of
from ckpt_cli.core.runs.save import Save

_SUFFIX = re.compile(r"\.(pt|pth|pth\.tar|ckpt|safetensors|bin)$")
_COUNTER = re.compile(r"(global)?steps?|iter(ation)?s?|epochs?|ep|ba|checkpoint|ckpt|chkpt|updates?|samples|tokens")
_MAYBE_COUNTER = re.compile(r"e|s|b|it|gs|batch")
_METRIC = re.compile(
    r".*(loss|score|acc(uracy)?\d?|error|metric|reward)|val|err|f1|top[15]|auc|auroc|ppl|perplexity|bleu|rouge.?"
    r"|[wc]er|map|m?iou|dice|psnr|ssim|fid|r?mse|mae"
)
_SETTING = re.compile(
    r".*(fold|seed)|split|cv|k|rank|run|trial|exp(eriment)?|v(er(sion)?)?|stage|phase|task|client|member"
    r"|lr|rate|wd|decay|dropout|alpha|beta\d?|gamma|lambda|temp(erature)?|momentum|ratio"
)
_FILLER = re.compile(r"last|latest|final|best|global|consumed|train|valid(ation)?|eval|test")
_SHORTEST_TIMESTAMP = 6


@dataclass(frozen=True)
class SaveName:
    series: tuple[str, ...]
    """The words and numbers that are left without its counters and scores, as `fold 0` of `fold0-epoch=1.ckpt`."""
    is_counted: bool
    scores: Mapping[str, float]


def name_of(save: Save) -> SaveName:
    if save.number is not None and not save.shares_folder:  # its trainer's own name for a step
        label = fields_of(save.name)[0].word.lower()
        return SaveName(() if _is_generic(label) else (label,), is_counted=True, scores={})
    fields = fields_of(_SUFFIX.sub("", save.name.lower()))
    words = [re.findall(r"[^\W_]+", text) for text, _ in fields]
    labels = [each[-1] if each else "" for each in words]
    counters = [at for at, label in enumerate(labels) if _COUNTER.fullmatch(label) and fields[at][1]]
    # Some count epochs from 1 in the name, and from 0 in the file.
    recorded = {save.step, *(() if save.epoch is None else range(save.epoch - 1, save.epoch + 2))}
    series, scores, is_counted = [], {}, bool(counters)
    for at, ((text, number), label) in enumerate(zip(fields, labels, strict=True)):
        series += [word for word in words[at] if not _is_generic(word)]
        if not number or at in counters:
            continue
        follows_counter = bool(counters) and at > counters[0]
        may_count = not counters or _MAYBE_COUNTER.fullmatch(label) or (follows_counter and not label)
        if _SETTING.fullmatch(label):
            series.append(number)
        elif _METRIC.fullmatch(label) or ("." in number and (not label or text.rstrip("-").endswith("="))):
            scores[label] = -float(number) if text.endswith(("=-", "_-", "--")) else float(number)
        elif may_count and float(number) in recorded:
            is_counted = True
        elif label or not follows_counter or len(number) < _SHORTEST_TIMESTAMP:
            series.append(number)
    return SaveName(tuple(series), is_counted, scores)


def _is_generic(word: str) -> bool:
    return any(pattern.fullmatch(word) for pattern in (_COUNTER, _MAYBE_COUNTER, _METRIC, _FILLER))


def best_by_name(series: Sequence[Save], monitored: str | None) -> Iterator[tuple[Save, str]]:
    """A name does not say whether less or more is better, so both ends count. The best by `monitored` is on record."""
    scores: defaultdict[str, dict[Save, float]] = defaultdict(dict)
    for save in series:
        for label, score in name_of(save).scores.items():
            scores[label][save] = score
    for label, of in scores.items():
        low, high = min(of.values()), max(of.values())
        is_setting = low == high and len(of) > 1 and not _METRIC.fullmatch(label)
        if is_setting or (monitored is not None and monitored.lower().endswith(label)):
            continue
        for save, score in of.items():
            if score in (low, high):
                yield save, f"its name has the {'lowest' if score == low else 'highest'} {label or 'score'}"
