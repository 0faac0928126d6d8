"""How a job's pictures are prepared, which is settled before it starts and holds for all of its rows."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tensorkiln.ir.program import Port
from tensorkiln.model.preprocessing.metadata import Metadata
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.preprocessing.picture_input import (
    PictureInput,
    UnknownNormalisationError,
    layout_of,
    picture_input,
)
from tensorkiln.tools.batch.listing import is_array
from tensorkiln.tools.batch.results import another_job


def settle_pictures(
    groups: Sequence[Sequence[Port]],
    outputs: Sequence[Port],
    given: Preprocessing,
    read_metadata: Callable[[], Metadata],
    earlier: Mapping[str, Any] | None,
    folder: Path,
) -> tuple[dict[str, PictureInput], dict[str, Any]]:
    """By input, with the job's settings that say so. Each group has the inputs that one picture may be for."""
    groups = [ports for ports in groups if sum(bool(layout_of(port)) for port in ports) == 1]
    metadata = read_metadata() if groups else {}
    if earlier and all(map(is_array, earlier["inputs"])):
        earlier = None
    settled = [_settled(ports, outputs, given, metadata, earlier, folder) for ports in groups]
    return {wanted.name: wanted for wanted in settled}, picture_settings(given, settled)


def picture_settings(given: Preprocessing, settled: Sequence[PictureInput]) -> dict[str, Any]:
    options = asdict(given)
    del options["normalise"]  # only what it comes to counts
    settings = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return settings | {_setting(wanted): _described(wanted) for wanted in settled}


def _settled(
    ports: Sequence[Port],
    outputs: Sequence[Port],
    given: Preprocessing,
    metadata: Metadata,
    earlier: Mapping[str, Any] | None,
    folder: Path,
) -> PictureInput:
    """A job of the first release recorded no preparation. It goes on as it began, unless that is known to be wrong."""
    begun = picture_input(ports, outputs, replace(given, normalise=None), None)
    if not earlier or earlier["settings"].get(_setting(begun), _described(begun)) != _described(begun):
        with suppress(UnknownNormalisationError):  # a job that was begun before its detector's family was known
            plain = picture_input(ports, (), given, metadata)
            if earlier and earlier["settings"].get(_setting(plain)) == _described(plain):
                return plain
        return picture_input(ports, outputs, given, metadata)
    try:
        wanted = picture_input(ports, outputs, given, metadata)
    except UnknownNormalisationError:
        doubt = "the model does not tell whether that is right: if it is not, give --normalise and --restart"
        warnings.warn(f"{folder} was begun with pixels scaled by 1/255, and goes on so, but {doubt}", stacklevel=1)
        return begun
    if wanted.normalisation != begun.normalisation:
        raise another_job(folder, "the normalisation", asdict(begun.normalisation), asdict(wanted.normalisation))
    return begun


def _setting(wanted: PictureInput) -> str:
    return f"the preparation of pictures for {wanted.name!r}"


def _described(wanted: PictureInput) -> Any:
    """As JSON gives it back."""
    return json.loads(json.dumps(asdict(wanted.normalisation) | asdict(wanted.fitting)))
