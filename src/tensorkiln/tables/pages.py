"""A report as one HTML page that loads nothing and runs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

Report = Mapping[str, Any]
Row = tuple[str, ...]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { margin: .3em 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 2px 16px 2px 0; border-bottom: 1px solid #e1e5ea; white-space: nowrap }
td:last-child { white-space: normal; overflow-wrap: anywhere; width: 100% }
.warning { background: #fff4d6; padding: .5em 1em }
"""


def page(title: str, style: str, warnings: Iterable[str], parts: Iterable[str]) -> bytes:
    """The title and the warnings are text, and the parts are HTML."""
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style><h1>{escape(title)}</h1>",
        *(f'<p class="warning">Warning: {escape(message)}</p>' for message in warnings),
        *parts,
        "</html>\n",
    ]
    return "\n".join(lines).encode(errors="backslashreplace")


def table(rows: Sequence[Row], *, has_heading: bool = True) -> str:
    tags = ["th" if has_heading else "td", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
