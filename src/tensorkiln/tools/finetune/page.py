"""A report as an HTML page, which holds the pictures that the model got wrong."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

from PIL import ImageOps

from tensorkiln.errors import InputError
from tensorkiln.tables.pages import Report, page, table
from tensorkiln.tasks.vision.decoding import decode_picture
from tensorkiln.tools.finetune.examples import Example
from tensorkiln.tools.finetune.tables import WIDEST_CONFUSION, class_rows, summary_rows
from tensorkiln.tools.finetune.texts import read_text

_STYLE = """
.confusion { width: auto; display: block; overflow-x: auto } .confusion th { padding: 4px 8px }
.confusion td { width: auto; min-width: 1.6em; padding: 4px; text-align: center; white-space: nowrap }
.confusion thead th { writing-mode: vertical-rl; rotate: 180deg; border: 0 }
.mistakes { display: grid; grid-template-columns: repeat(auto-fill, 160px); gap: 16px }
figure { margin: 0; font-size: 13px; overflow-wrap: anywhere } small { display: block; color: #4a5565 }
img { display: block; width: 160px; height: 160px }
blockquote { margin: 0 0 .3em; padding: .5em; background: #f1f3f6 }
"""
_SIDE, _LONGEST_QUOTE, _MOST_SHOWN = 160, 200, 200
_RIGHT, _WRONG = "43 108 176", "192 86 33"


def render_page(report: Report, examples: Sequence[Example]) -> bytes:
    named, mistakes = {example.name: example for example in examples}, report["mistakes"]
    parts = [table(summary_rows(report), has_heading=False), "<h2>Classes</h2>", table(class_rows(report))]
    if len(report["classes"]) <= WIDEST_CONFUSION:
        parts += ["<h2>Confusion</h2><p>A row is a true class, and a column what it was taken for.</p>"]
        parts += [_confusion(report)]
    if mistakes:
        shown = f"The {_MOST_SHOWN} surest of {len(mistakes):,}" if mistakes[_MOST_SHOWN:] else "The surest first"
        figures = "\n".join(_figure(each, named[each["name"]]) for each in mistakes[:_MOST_SHOWN])
        parts += [f'<h2>Mistakes</h2><p>{shown}.</p><div class="mistakes">{figures}</div>']
    if skipped := [(each["reason"],) for each in report["skipped"][:_MOST_SHOWN]]:
        parts += ["<h2>Skipped</h2>", table(skipped, has_heading=False)]
    return page(f"Fine-tuning of {report['source'] or 'a model'}", _STYLE, report["warnings"], parts)


def _confusion(report: Report) -> str:
    headings = [f"<th>{escape(each['label'])}</th>" for each in report["classes"]]
    lines = []
    for row, counts in enumerate(report["confusion"]):
        cells = "".join(_cell(count, sum(counts), _RIGHT if at == row else _WRONG) for at, count in enumerate(counts))
        lines.append(f"<tr>{headings[row]}{cells}</tr>")
    return f'<table class="confusion"><thead><tr><th></th>{"".join(headings)}</tr></thead>{"".join(lines)}</table>'


def _cell(count: int, total: int, colour: str) -> str:
    return f'<td style="background: rgb({colour} / {0.6 * count / total:.2f})">{count or ""}</td>'


def _figure(mistake: Report, example: Example) -> str:
    verdict = f"<b>{escape(mistake['label'])}</b>, taken for {escape(mistake['predicted'])} ({mistake['score']:.0%})"
    caption = f"<figcaption>{verdict}<small>{escape(example.name)}</small></figcaption>"
    return f"<figure>{_preview(example)}{caption}</figure>"


def _preview(example: Example) -> str:
    """Arrays have none."""
    with suppress(InputError):
        if isinstance(example.content, Path):
            thumbnail = ImageOps.pad(decode_picture(example.content), (_SIDE, _SIDE), color="white")
            thumbnail.save(file := io.BytesIO(), "JPEG")
            return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
    with suppress(InputError):
        if isinstance(example.content, Path | str):
            text = read_text(example)
            return f"<blockquote>{escape(text[:_LONGEST_QUOTE])}{'...' * (len(text) > _LONGEST_QUOTE)}</blockquote>"
    return ""
