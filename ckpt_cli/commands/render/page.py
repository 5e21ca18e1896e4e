"""Blocks as one HTML page that needs no other file, and runs no script."""

from __future__ import annotations

import html
from collections.abc import Iterable

from ckpt_cli import __version__
from ckpt_cli.commands.document import Bar, Block, Cell, Code, Facts, Heading, Headline, Message, Paragraph, Plot, Table
from ckpt_cli.commands.render.plots import plot_html
from ckpt_cli.commands.render.text import safe

_STYLE = """
:root { color-scheme: light dark; --ink: #1f2328; --quiet: #636c76; --rule: #d8dee4; --wash: #f4f6f8;
  --bar: #2f6fdb; --good: #1a7f37; --bad: #c92a2a; --warning: #9a6700; --mono: ui-monospace, Menlo, monospace }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --quiet: #9198a1; --rule: #373e47; --wash: #1c2128;
  --bar: #5c9bff; --good: #3fb950; --bad: #ff7b72; --warning: #d29922 } }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.5 system-ui, sans-serif; color: var(--ink);
  overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.05rem; margin: 2rem 0 .5rem }
p { margin: .5rem 0 } footer { margin-top: 2.5rem; font-size: .85rem }
.good { color: var(--good) } .bad { color: var(--bad) } .warning { color: var(--warning) }
.strong { font-weight: 600 } .note { color: var(--bar) } .quiet, footer, th, dt { color: var(--quiet) }
.verdict { border-left: 4px solid; background: var(--wash); padding: .5rem 1rem; margin: 1rem 0 }
.verdict p + p { color: var(--ink) } .verdict p:first-child { font-weight: 600 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem } dd { margin: 0 }
pre { background: var(--wash); padding: .5rem .75rem; white-space: pre-wrap; user-select: all }
pre, td, dd { font: 13px/1.7 var(--mono) }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .1rem 1rem .1rem 0; border-bottom: 1px solid var(--rule); min-width: 6em }
th { font-weight: 500; font-size: .85rem } .number { text-align: right; white-space: nowrap; min-width: 0 }
.chart td { border: 0; padding-block: 0 } .chart .track { width: 40% }
.bar { height: .8rem; background: currentColor; border-radius: 0 2px 2px 0; print-color-adjust: exact }
.bar.plain { color: var(--bar) }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(14rem, 1fr)); gap: .75rem 1rem }
figure { margin: 0 } figcaption { font: 13px/1.7 var(--mono) } svg text { font-size: 11px; fill: var(--quiet) }
svg path { fill: none } .axis { stroke: var(--rule) } .line { stroke: var(--bar); stroke-width: 1.5 }
.gap { stroke: var(--bad) } circle { fill: var(--bar) }
.heat { table-layout: fixed; print-color-adjust: exact } .heat .names { width: 32% }
.heat td, .heat th { min-width: 0; padding: 0; white-space: nowrap } .heat td:first-child { white-space: normal }
.heat .hot { background: var(--bar) }
.scale { display: inline-block; width: 8rem; height: .7rem;
  background: linear-gradient(90deg, var(--wash), var(--bar)) }
"""


def page(title: str, blocks: Iterable[Block]) -> str:
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{_escaped(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{_escaped(title)}</h1>",
        *map(_block, blocks),
        f"<footer>ckpt {__version__}</footer>\n</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return html.escape(safe(text))


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f'<h2 class="{block.tone.value}">{_escaped(block.text)}</h2>'
    if isinstance(block, Headline):
        sentences = "".join(f"<p>{_escaped(each)}</p>" for each in block.sentences)
        return f'<div class="verdict {"good" if block.is_good else "bad"}">{sentences}</div>'
    if isinstance(block, Paragraph):
        return f'<p class="{block.tone.value}">{_escaped(block.text)}</p>'
    if isinstance(block, Facts):
        rows = "".join(f"<dt>{_escaped(label)}</dt><dd>{_escaped(value)}</dd>" for label, value in block.rows)
        return f"<dl>{rows}</dl>"
    if isinstance(block, Message):
        tone, (first, *rest) = block.tone.value, block.text.split("\n")
        start = f'<p><strong class="{tone}">{_escaped(block.label)}</strong> ' if block.label else f'<p class="{tone}">'
        return f"{start}{_escaped(first)}</p>" + (_block(Code(rest)) if rest else "")
    if isinstance(block, Code):
        return "<pre>" + "\n".join(map(_escaped, block.lines)) + "</pre>"
    if isinstance(block, Plot):
        return plot_html(block, _escaped)
    if isinstance(block, Table):
        return _table(block)
    return "\n".join(['<table class="chart">', *map(_bar, block.bars), "</table>"])


def _table(table: Table) -> str:
    kinds = ["number " if is_number else "" for is_number in table.is_number]

    def row(tag: str, cells: Iterable[Cell]) -> str:
        inner = "".join(
            f'<{tag} class="{kind}{cell.tone.value}">{_escaped(cell.text)}</{tag}>'
            for kind, cell in zip(kinds, cells, strict=True)
        )
        return f"<tr>{inner}</tr>"

    rows = [row("th", map(Cell, table.titles))] if any(table.titles) else []
    rows += [row("td", cells) for cells in table.cells()]
    return "\n".join(['<div class="scroll"><table>', *rows, "</table></div>"])


def _bar(bar: Bar) -> str:
    tone, width = bar.tone.value, max(bar.share * 100, 0.3) if bar.share else 0
    return (
        f'<tr class="{tone}"><td>{_escaped(bar.label)}</td><td class="number">{_escaped(bar.value)}</td>'
        f'<td class="track"><div class="bar {tone}" style="width:{width:.1f}%"></div></td></tr>'
    )
