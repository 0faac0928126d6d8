"""Pictures, videos and sound among a command's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL import Image

from tensorkiln.cli import files
from tensorkiln.cli.summaries import Summary
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import STRING
from tensorkiln.model.preprocessing.declared import SAMPLE_RATES, Fitting
from tensorkiln.model.preprocessing.geometry import Placement
from tensorkiln.model.preprocessing.metadata import Metadata
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import PictureInput, picture_input
from tensorkiln.tasks.vision.decoding import PICTURE_SUFFIXES, decode_picture
from tensorkiln.tasks.vision.pictures import fit_picture

SOUND_SUFFIXES = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff")
VIDEO_SUFFIXES: tuple[str, ...] = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv")
VIDEO_SUFFIXES += (".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc")
_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")


class MediaInputs:
    """Every file but a video is read at once, so that a bad one is reported before anything is compiled."""

    def __init__(self, arguments: Iterable[str] | None) -> None:
        self.paths: list[str] = []
        self.pictures: list[tuple[str | None, str, Image.Image]] = []
        self.sounds: list[tuple[str | None, str, tuple[Any, int]]] = []
        self.videos: list[tuple[str | None, str]] = []
        self._arrays: list[files.GivenArray] = []
        self.fitted: list[tuple[PictureInput, Placement]] = []
        self.summaries: list[Summary] = []
        """How each picture and sound was prepared."""
        for argument in arguments or ():
            name, path = files.split_argument(argument)
            self.paths.append(path)
            if Path(path).suffix.lower() in PICTURE_SUFFIXES:
                self.pictures.append((name, path, decode_picture(path)))
            elif Path(path).suffix.lower() in SOUND_SUFFIXES:
                from tensorkiln.tasks.speech.sound import read_sound  # loads libsndfile

                self.sounds.append((name, path, read_sound(path)))
            elif Path(path).suffix.lower() in VIDEO_SUFFIXES:
                self.videos.append((name, path))
            else:
                self._arrays += files.read_inputs([argument])
        if len(self.sounds) > 1:
            raise InputError("give one sound at a time")
        if self.videos and len(self.paths) > 1:
            raise InputError(f"a video must be the only input, but {self.videos[0][1]} is one of {len(self.paths)}")

    def free_inputs(self, inputs: Sequence[Port]) -> Sequence[Port]:
        """Those that a file without a name may be for."""
        return [port for port in inputs if port.name not in {item.name for item in self._arrays}] or inputs

    def feeds(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        metadata: Metadata,
        preprocessing: Preprocessing,
        rate: int | None,
        head: str | None = None,
        *,
        avoids_cropping: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Those of one run, or of one for each window of a sound that is longer than its input."""
        given, free = list(self._arrays), self.free_inputs(inputs)
        for name, path, picture in self.pictures:
            chosen = replace(preprocessing, input=name)
            wanted = picture_input(inputs if name else free, outputs, chosen, metadata, head)
            if avoids_cropping and not chosen.resize and wanted.fitting == Fitting("crop"):
                wanted = replace(wanted, fitting=Fitting("stretch"))
            array, placement = fit_picture(picture, wanted)
            given.append(files.GivenArray(path, wanted.name, array))
            self.record(path, wanted, placement)
        if not self.sounds:
            yield files.to_feeds(given, inputs)
            return
        from tensorkiln.tasks.speech.sound import fit_sound

        [(name, path, (samples, file_rate))] = self.sounds
        port = _sound_port(inputs if name else free, name, path)
        if port.dtype == STRING:
            yield files.to_feeds([*given, *files.read_inputs([f"{port.name}={path}"])], inputs)
            return
        parts, rate = fit_sound(samples, file_rate, port, rate or _rate_among(given), metadata)
        self.summaries.append({"name": port.name, "file": path, "sample_rate": rate, "windows": len(parts)})
        for part in parts:
            yield files.to_feeds([*given, files.GivenArray(path, port.name, part)], inputs)

    def record(self, path: str, wanted: PictureInput, placement: Placement) -> None:
        """How a picture was prepared."""
        self.fitted.append((wanted, placement))
        self.summaries.append(picture_summary(path, wanted, placement))


def _rate_among(arrays: Iterable[files.GivenArray]) -> int | None:
    """Some models are told the rate by an input of its own."""
    rates = (item.array.item() for item in arrays if item.name in _RATE_INPUTS and item.array.size == 1)
    return next((int(rate) for rate in rates if rate in SAMPLE_RATES), None)


def _sound_port(ports: Sequence[Port], name: str | None, path: str) -> Port:
    from tensorkiln.tasks.speech.sound import waveform_axis

    named = [port for port in ports if name in (None, port.name)]
    fitting = [port for port in named if waveform_axis(port) is not None] or named
    if len(fitting) != 1:
        raise files.unnamed_input(path, ports)
    return fitting[0]


def picture_summary(path: str, wanted: PictureInput, placement: Placement) -> Summary:
    chosen = {"resize": wanted.fitting.resize, "share": wanted.fitting.share, **asdict(wanted.normalisation)}
    return {"name": wanted.name, "file": path, "size": placement.canvas, **chosen, "declared_in": wanted.origin}


def preparation_text(summary: Summary) -> str:
    if "sample_rate" in summary:
        parts = f", in {summary['windows']} windows" if summary["windows"] > 1 else ""
        return f"{summary['file']}: mono at {summary['sample_rate']} Hz{parts}"
    mean, scale = (",".join(f"{number:.4g}" for number in summary[key]) for key in ("mean", "scale"))
    height, width = summary["size"]
    centre = "" if (share := min(summary["share"])) == 1 else f" the central {share:.1%}"
    fitting = f"{summary['resize']}{centre} to {width}x{height}, {summary['channel_order']}"
    origin = f", from {summary['declared_in']}" if summary["declared_in"] else ""
    return f"{summary['file']}: {fitting}, mean {mean}, scale {scale}{origin}"
