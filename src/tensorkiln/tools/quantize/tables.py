"""A report as rows of text, for the terminal and for the page."""

from collections.abc import Mapping

from tensorkiln.tables.pages import Report, Row


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def summary_rows(report: Report) -> list[Row]:
    size, time, measured = report["bytes"], report["milliseconds"], report["measured_on"]

    def change(pair: Mapping[str, float], better: str, worse: str) -> str:
        ratio = pair["before"] / pair["after"]
        return f"{max(ratio, 1 / ratio):.2f} times {better if ratio >= 1 else worse}"

    mode, error = report["mode"], percent(report["error"])
    if calibration := report["calibration"]:
        mode += f", {calibration['method']} calibration on {calibration['samples']} samples"
    error += f" on {measured['samples']} {measured['kind']} sample" + "s" * (measured["samples"] > 1)
    rows: list[Row] = [("written", report["output"]), ("mode", mode), ("error", error)]
    if boxes := report["boxes"]:
        rows[-1] = "error", f"{error}, by matched boxes"
        counts = ", ".join(f"{boxes[kind]} {kind}" for kind in ("matched", "marginal", "lost", "added"))
        rows.append(("boxes", f"as {boxes['head']}, of scores from {boxes['threshold']:g}: {counts}"))
        if boxes["matched"]:
            means = f"an overlap of {boxes['overlap']:.1%}, and scores {boxes['score_change']:.3f} apart"
            rows.append(("matched boxes", f"on average {means}"))
    if report["max_error"] is not None:
        kept = sum(layer["precision"] == "float" for layer in report["layers"])
        outcome = f"{kept} of {len(report['layers'])} layers in floats; {percent(report['plain_error'])} with none"
        rows.append(("budget", f"{percent(report['max_error'])}, met with {outcome}"))
    return [
        *rows,
        ("size", f"{size['before'] / 1e6:,.3f} -> {size['after'] / 1e6:,.3f} MB, {change(size, 'smaller', 'larger')}"),
        ("time", f"{time['before']:,.3f} -> {time['after']:,.3f} ms, {change(time, 'faster', 'slower')}"),
        ("in integers", f"{report['integer_share']:.1%} of the multiply-adds"),
    ]


def output_rows(report: Report) -> list[Row]:
    rows = [(percent(each["error"]), percent(each["top1_agreement"]), each["name"]) for each in report["outputs"]]
    return [("error", "top-1 agreement", "output"), *rows]


def layer_rows(report: Report) -> list[Row]:
    rows = [
        (percent(each["error"]), percent(each["sensitivity"]), each["precision"], each["operator"], each["name"])
        for each in report["layers"]
    ]
    return [("error", "sensitivity", "precision", "operator", "layer"), *rows]
