"""The pieces that every view is built from. All of them make a checkpoint's text safe to print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from ckpt_cli.commands.output import safe
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.formatting import counted

Cell = str | RenderableType
_LAYOUTS = {
    "bf16-optimizer": "BF16_Optimizer",
    "universal": "universal checkpoint",
    "dcp": "torch.distributed.checkpoint",
    "torch": "torch file",
    "safetensors": "safetensors file",
    "sharded": "sharded weights",
}
_EIGHTHS = " ▏▎▍▌▋▊▉"


def text(*parts: str | tuple[str, str]) -> Text:
    """Each part is a string, or a string and its style."""
    return Text.assemble(*(safe(part) if isinstance(part, str) else (safe(part[0]), part[1]) for part in parts))


def line(*parts: str | tuple[str, str]) -> Text:
    """As `text`, but never wrapped by us, so that a path or a command can be copied whole."""
    whole = text(*parts)
    whole.no_wrap = True
    return whole


def heading(title: str) -> Text:
    return Text.assemble("\n", (safe(title), "bold"))


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A column whose title starts with ">" is right-aligned. Long names fold; they are never cut."""
    has_titles = any(title.lstrip(">") for title in columns)
    grid = Table(
        box=box.SIMPLE_HEAD if has_titles else None,
        show_header=has_titles,
        show_edge=False,
        pad_edge=False,
        header_style="dim",
    )
    grid.collapse_padding = has_titles
    for title in columns:
        is_number = title.startswith(">")
        grid.add_column(
            title.removeprefix(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


class Bar:
    """A horizontal bar, `share` of `width` long; in ASCII where the terminal has no blocks."""

    def __init__(self, share: float, width: int = 30, style: str = "cyan") -> None:
        self.share, self.width, self.style = min(max(share, 0.0), 1.0), width, style

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(min(8, self.width), self.width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        eighths = round(self.share * min(self.width, options.max_width) * 8)
        whole, rest = divmod(max(eighths, self.share > 0), 8)
        yield Text(
            "#" * (whole + (rest > 0)) if options.ascii_only else "█" * whole + _EIGHTHS[rest].strip(), self.style
        )


def describe(checkpoint: Checkpoint) -> str:
    """A few words on what kind of checkpoint this is."""
    training = checkpoint.training
    if training is None:
        return _LAYOUTS[checkpoint.layout]
    stage = f"ZeRO stage {training.zero_stage}" if training.zero_stage else "DeepSpeed without ZeRO"
    parts = [_LAYOUTS.get(checkpoint.layout, stage), counted(training.world_size, "rank")]
    sizes = {
        "tensor": training.tensor_parallel,
        "pipeline": training.pipeline_parallel,
        "expert": training.expert_parallel,
    }
    parts += [f"{kind} parallel {size}" for kind, size in sizes.items() if size > 1]
    return ", ".join(parts if training.global_steps is None else [*parts, f"step {training.global_steps:,}"])


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
