"""A report as rows of text, for the terminal and for the page."""

from __future__ import annotations

from tensorkiln.tables.pages import Report, Row

WIDEST_CONFUSION = 40
"""Of more classes, no table could be read."""


def summary_rows(report: Report) -> list[Row]:
    (low, high), trained = report["interval"], f"a head on {report['features']}"
    if report["layers"]:
        trained += f", and {len(report['layers'])} layers from {report['layers'][0]} on for {report['epochs']} epochs"
    accuracy = f"{report['accuracy']:.1%} of {report['held_out']:,} held-out examples"
    rows: list[Row] = [
        ("written", report["output"]),
        ("trained", trained),
        ("accuracy", f"{accuracy} (95% interval: {low:.1%} to {high:.1%})"),
    ]
    if report["skipped"] or report["duplicates"]:
        rows.append(("left out", f"{len(report['skipped']):,} skipped, {report['duplicates']:,} duplicates"))
    return [*rows, ("time", f"{report['seconds']:,.1f} s")]


def class_rows(report: Report) -> list[Row]:
    rows = [tuple(str(each[key]) for key in ("learnt", "held_out", "right", "label")) for each in report["classes"]]
    return [("learnt", "held out", "right", "class"), *rows]


def confusion_rows(report: Report) -> list[Row]:
    """The columns are the rows' classes, by their numbers."""
    pairs = enumerate(zip(report["classes"], report["confusion"], strict=True))
    rows = [(str(at), *(str(count or ".") for count in counts), each["label"]) for at, (each, counts) in pairs]
    return [("taken for", *map(str, range(len(rows))), "true class"), *rows]


def mistake_rows(report: Report) -> list[Row]:
    rows = [(each["label"], each["predicted"], f"{each['score']:.0%}", each["name"]) for each in report["mistakes"]]
    return [("class", "taken for", "score", "example"), *rows]
