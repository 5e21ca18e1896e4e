"""What `inspect --history` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Curve, Detail, Document, Heading, Paragraph, Plot, Tone, more
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.operations.inspect.history import History, LayerHistory


def history_view(history: History, metric_name: str | None, detail: Detail) -> Document:
    moments = history.checkpoints
    if not moments:
        return
    known = [each.step for each in moments if each.step is not None]
    steps = known if len(known) == len(moments) else list(range(1, len(moments) + 1))
    axis = "step" if steps is known else "checkpoint"
    yield Heading(f"History of {counted(len(moments), 'checkpoint')}, from {moments[0].name} to {moments[-1].name}")
    logged = Curve("loss", [each.step for each in history.losses], [each.loss for each in history.losses])
    curves = [
        logged,
        Curve(metric_name or "", steps, [each.metric for each in moments]),
        Curve("norm", steps, [each.norm for each in moments]),
        Curve("distance moved", steps, [each.distance for each in moments]),
    ]
    yield Plot("", axis, [each for each in curves if each.finite])
    if (first := history.first_non_finite) is not None:
        when = first.name if first.step is None else f"{first.name}, at step {first.step:,}"
        yield Paragraph(f"NaN or Inf first appears in {when}: {folded_text(first.non_finite, 4)}.", Tone.BAD)
    if history.never_moved:
        yield Paragraph(f"Never moved: {folded_text(history.never_moved, 3 if detail.folds else 10**6)}.", Tone.WARNING)
    layers = detail.times(4).first(history.layers)
    if len(moments) > 1:
        yield Heading("Distance moved since the checkpoint before, as a share of the norm")
        yield Plot("Layer", axis, [Curve(each.name, steps[1:], _shares(each)) for each in layers], is_heat_map=True)
    yield Heading("Norms")
    yield Plot("Layer", axis, [Curve(each.name, steps, each.norms) for each in layers])
    yield from more(len(history.layers) - len(layers), "more layer")


def _shares(layer: LayerHistory) -> list[float | None]:
    """Of the larger norm, since a layer may begin at zero."""
    triples = zip(layer.distances[1:], layer.norms, layer.norms[1:], strict=False)
    return [moved and moved / max(before or 0, after or 0) for moved, before, after in triples]
