"""`tensorkiln quantize`."""

from pathlib import Path
from typing import Annotated

import typer

import tensorkiln
from tensorkiln.cli.options import AsJson, ModelOptions
from tensorkiln.cli.picture_options import HeadName, LeastScore, with_picture_options
from tensorkiln.cli.terminal import progress_bar, show_json, show_table
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.tasks.vision import THRESHOLD
from tensorkiln.tools.quantize.tables import layer_rows, output_rows, summary_rows

UNSHARED = ("backend", "target", "precision", "trust_code")


@with_picture_options
def quantize(
    options: ModelOptions,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.kiln", help="Write the model here.")],
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of .npz, .npy or image samples.")] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="int8 (the default with --data), int16, dynamic (the default without), weights8, weights4 or float16.",
        ),
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="NAME", help="mse (the default for int8), minmax, percentile or entropy.")
    ] = None,
    percentile: Annotated[float, typer.Option(metavar="P", help="For --calibration percentile.")] = 99.999,
    bias_correction: Annotated[bool, typer.Option(help="Cancel the shift that rounding the weights gives.")] = True,
    block_size: Annotated[
        int, typer.Option(metavar="N", help="Weights for each scale, in weights8 and weights4.")
    ] = 32,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="E",
            help="Leave layers in floats until the relative error is at most this: with --data, 0.05. inf for none.",
        ),
    ] = None,
    head: HeadName = None,
    threshold: LeastScore = THRESHOLD,
    preprocessing: Preprocessing,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write the report as a page too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Quantise a model, and report its error, size and speed."""
    with progress_bar() as progress:
        result = tensorkiln.quantize(
            options.model,
            output,
            data,
            mode=mode,
            calibration=calibration,
            percentile=percentile,
            bias_correction=bias_correction,
            block_size=block_size,
            max_error=max_error,
            normalise=preprocessing.normalise,
            mean=preprocessing.mean,
            scale=preprocessing.scale,
            channel_order=preprocessing.channel_order,
            resize=preprocessing.resize,
            head=head,
            threshold=threshold,
            report=report,
            shapes=options.shapes,
            inputs=options.input_tensor or None,
            outputs=options.output_tensor,
            signature=options.signature,
            operators=options.custom_operators,
            threads=options.threads,
            progress=progress,
        )
    if as_json:
        show_json(result)
        return
    show_table(layer_rows(result), "layers")
    show_table(output_rows(result), "\noutputs")
    show_table(summary_rows(result), "\nsummary")
