"""`tensorkiln transcribe`."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import files
from tensorkiln.cli.language_options import UNSHARED as UNSHARED
from tensorkiln.cli.language_options import Weights, load_transcriber_visibly
from tensorkiln.cli.options import ModelOptions
from tensorkiln.cli.terminal import show_error, show_piece
from tensorkiln.errors import Error, InputError
from tensorkiln.ir.printer import printable
from tensorkiln.system.atomic import WriteError, replacing
from tensorkiln.tables.records import storable

if TYPE_CHECKING:
    from tensorkiln.tasks.speech.transcription import Segment, Transcription


class Format(StrEnum):
    TXT = "txt"
    SRT = "srt"
    VTT = "vtt"
    JSON = "json"


def transcribe(
    options: ModelOptions,
    sounds: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="WAV, FLAC, MP3, Ogg or the like; - for standard input.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="A .txt, .srt, .vtt or .json file, or a FOLDER/ for them."),
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="Of standard output, or of the files in a folder. By default, txt.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as fr or French. By default it is found in each file.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="transcribe, or translate into English.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Short for --task translate.")] = False,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Names, spellings or a style to follow.")] = None,
    timestamps: Annotated[bool, typer.Option(help="Without them, a segment lasts up to 30 seconds.")] = True,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest tokens.")] = 0.0,
    weights: Weights = None,
) -> None:
    """Turn speech into text with Whisper, and print it as it comes.

    MODEL is a hub name such as openai/whisper-base, a checkpoint's folder, or a .kiln file. A FILE that fails does not
    stop the others, but makes the exit status 1.
    """
    if translate and task not in (None, "translate"):
        raise typer.BadParameter(f"it contradicts --task {task}", param_hint="--translate")
    if not any(name == files.STANDARD_INPUT or os.path.exists(name) for name in sounds):
        raise InputError(f"cannot read {sounds[0]}: there is no such file")
    places, format = _destinations(sounds, output, format, [*files.model_files(options.model), *sounds])
    model, failures = load_transcriber_visibly(options, weights), 0
    request = model.request(language, "translate" if translate else task, prompt, timestamps, temperature)
    for name, place in zip(sounds, places, strict=True):
        try:
            with replacing(place) if place else nullcontext() as file:
                transcription = model.start(
                    files.standard_input() if name == files.STANDARD_INPUT else name, None, request
                )
                if len(sounds) > 1 and (file or format == Format.TXT):
                    show_piece(f"==> {printable(name)} <==\n")
                for piece in _pieces(name, transcription, format, is_echoed=bool(file)):
                    if file:
                        file.write(piece.encode())
                    else:
                        show_piece(piece)
        except (InputError, WriteError) as error:
            show_error(str(error))
            failures += 1
    if failures:
        raise Error(f"{failures} of {len(sounds)} files failed") if len(sounds) > 1 else typer.Exit(1)


def _destinations(
    sounds: Sequence[str], output: str | None, format: Format | None, sources: Sequence[str]
) -> tuple[Sequence[Path | None], Format]:
    """For each sound, with None for standard output."""
    if output is None:
        if len(sounds) > 1 and format in (Format.SRT, Format.VTT):
            raise typer.BadParameter("each sound needs its own subtitles: add -o FOLDER/", param_hint="--format")
        return [None] * len(sounds), format or Format.TXT
    if not os.path.isdir(output) and not output.endswith(("/", os.sep)):
        if len(sounds) > 1:
            raise typer.BadParameter("several sounds need a folder, such as transcripts/", param_hint="--output")
        files.check_destination(Path(output), sources, [f".{each}" for each in ([format] if format else Format)])
        return [Path(output)], Format(Path(output).suffix[1:].lower())
    format, owners = format or Format.TXT, dict[str, str]()
    places = [
        Path(output, f"{'stdin' if name == files.STANDARD_INPUT else Path(name).stem}.{format}") for name in sounds
    ]
    for name, place in zip(sounds, places, strict=True):
        if (key := place.name.casefold()) in owners:
            raise Error(f"{owners[key]} and {name} would both be written to {place}: transcribe them apart")
        owners[key] = name
    Path(output).mkdir(parents=True, exist_ok=True)
    for place in places:
        files.check_destination(place, sources, [f".{format}"])
    return places, format


def _pieces(name: str, transcription: Transcription, format: Format, *, is_echoed: bool) -> Iterator[str]:
    from tensorkiln.tasks.speech import subtitles

    def segments() -> Iterator[Segment]:
        segment = None
        for segment in transcription:
            if is_echoed:
                show_piece("".join(subtitles.txt([segment])))
            yield segment
        if segment is None:
            warnings.warn(f"no speech was found in {name}", stacklevel=1)

    if format == Format.JSON:
        report = {"file": storable(name), **asdict(transcription.finish([*segments()]))}
        yield json.dumps(report, ensure_ascii=not is_echoed) + "\n"
    else:
        yield from {Format.TXT: subtitles.txt, Format.SRT: subtitles.srt, Format.VTT: subtitles.vtt}[format](segments())
