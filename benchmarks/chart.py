"""Draws docs/performance.svg from the table of leads in docs/performance.md, so that the two cannot disagree."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW, LABELS, PER_DOUBLING, TOP = 18, 300, 130, 34


def leads(page: str) -> list[tuple[str, float]]:
    """From the rows whose last cell is a lead in bold."""
    rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \|.*\| \*\*([\d.]+)\*\* \|$", page, re.MULTILINE)
    return [(f"{model}, {setting}", float(lead)) for model, setting, lead in rows]


def chart(rows: list[tuple[str, float]]) -> str:
    """Bars start at a lead of 1, on a logarithmic scale."""
    doublings = math.ceil(math.log2(max(lead for _, lead in rows)))
    width, height = LABELS + doublings * PER_DOUBLING + 50, TOP + ROW * len(rows) + 8
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts.append('<text x="8" y="14" font-weight="bold">The fastest correct peer\'s time over tensorkiln\'s</text>')
    for doubling in range(doublings + 1):
        x = LABELS + doubling * PER_DOUBLING
        parts.append(
            f'<path d="M{x} {TOP}V{height}" stroke="#ccc"/><text x="{x - 6}" y="{TOP - 4}">{2**doubling}x</text>'
        )
    for place, (label, lead) in enumerate(rows):
        y, length = TOP + ROW * place, round(math.log2(lead) * PER_DOUBLING)
        bar = f'x="{LABELS + min(length, 0)}" y="{y + 3}" width="{abs(length)}" height="{ROW - 5}"'
        parts.append(f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect {bar} fill="{"#2b6cb0" if lead >= 1 else "#c53030"}"/>')
        parts.append(f'<text x="{LABELS + max(length, 0) + 4}" y="{y + 13}">{lead:.2f}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="11">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(chart(leads((DOCS / "performance.md").read_text())))
