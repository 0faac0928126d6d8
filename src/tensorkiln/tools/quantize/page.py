"""A report as an HTML page."""

from collections.abc import Sequence
from html import escape

from tensorkiln.tables.pages import Report, page, table
from tensorkiln.tools.quantize.tables import layer_rows, output_rows, percent, summary_rows

_STYLE = """
svg { width: 100% } text { font-size: 13px; fill: #4a5565 } line { stroke: #e1e5ea }
rect, .key { fill: #2b6cb0; color: #2b6cb0 } .float { fill: #c05621; color: #c05621 }
"""
_WIDTH, _HEIGHT, _MARGIN, _TICKS = 900, 180, 64, 4


def render_page(report: Report) -> bytes:
    parts = [
        table(summary_rows(report), has_heading=False),
        "<h2>Size and time</h2>",
        _comparison(report),
        "<h2>Outputs</h2>",
        table(output_rows(report)),
        "<h2>Error after each layer</h2><p>Relative L2 error of the layer's result, with all that came before it.</p>",
        _bars(report, "error"),
    ]
    if any(layer["sensitivity"] is not None for layer in report["layers"]):
        parts += ["<h2>Sensitivity</h2><p>The output's error when only this layer is quantised.</p>"]
        parts += [_bars(report, "sensitivity")]
    parts += ["<h2>Layers</h2>", table(layer_rows(report))]
    return page(f"Quantisation of {report['source']}", _STYLE, report["warnings"], parts)


def _plot(shapes: Sequence[str], height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _comparison(report: Report) -> str:
    shapes = []
    for group, (key, unit, factor) in enumerate((("bytes", "MB", 1e-6), ("milliseconds", "ms", 1))):
        for row, (when, style) in enumerate((("before", "float"), ("after", ""))):
            top, width = 52 * group + 21 * row, 0.8 * _WIDTH * report[key][when] / max(report[key].values())
            shapes += [
                f'<text y="{top + 14}">{when}</text>',
                f'<rect class="{style}" x="{_MARGIN}" y="{top}" width="{width:.1f}" height="18"/>',
                f'<text x="{_MARGIN + width + 6:.1f}" y="{top + 14}">{report[key][when] * factor:,.3f} {unit}</text>',
            ]
    return _plot(shapes, 94, "size and time, before and after")


def _bars(report: Report, key: str) -> str:
    layers, base = report["layers"], _HEIGHT + 10
    highest, pitch = max(layer[key] or 0 for layer in layers) or 1, (_WIDTH - _MARGIN) / len(layers)
    shapes = []
    for tick in range(_TICKS + 1):
        y = base - _HEIGHT * tick / _TICKS
        shapes.append(f'<line x1="{_MARGIN}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>')
        shapes.append(
            f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{percent(highest * tick / _TICKS)}</text>'
        )
    for at, layer in enumerate(layers):
        height, style = _HEIGHT * (layer[key] or 0) / highest, "float" * (layer["precision"] == "float")
        box = f'x="{_MARGIN + at * pitch:.2f}" y="{base - height:.2f}" width="{0.8 * pitch:.2f}" height="{height:.2f}"'
        shapes.append(
            f'<rect class="{style}" {box}><title>{escape(layer["name"])}: {percent(layer[key])}</title></rect>'
        )
    legend = '<tspan class="key">■ quantised</tspan> <tspan class="float">■ left in floats</tspan>'
    shapes.append(f'<text x="{_MARGIN}" y="{base + 20}">layers in running order: {legend}</text>')
    return _plot(shapes, base + 26, f"{key} of each layer")
