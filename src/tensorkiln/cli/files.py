"""Where a command reads and writes, and NumPy's .npy and .npz files."""

import os
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from tensorkiln.errors import Error, InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, INT8, STRING, Array, DType, is_float
from tensorkiln.system.atomic import replacing
from tensorkiln.system.destinations import check_suffix

STANDARD_INPUT = "-"
_ARRAY_MAGIC, _ARCHIVE_MAGIC = np.lib.format.MAGIC_PREFIX, b"PK"
_SOUND_MAGIC = b"RIFF"  # a model that decodes a WAV file takes its bytes as a string
_UNNAMED_KEY = "arr_0"  # what `numpy.savez` calls a positional array


@dataclass(frozen=True)
class GivenArray:
    path: str
    name: str | None
    array: Array


def read_inputs(arguments: Iterable[str] | None) -> list[GivenArray]:
    """Needs no model, so that a bad file is reported before anything is compiled."""
    given = []
    for name, path in map(split_argument, arguments or ()):
        arrays = _read_file(path)
        if name is None:
            given += [GivenArray(path, key, array) for key, array in arrays.items()]
        elif name in arrays or len(arrays) == 1:
            given.append(GivenArray(path, name, arrays.get(name, next(iter(arrays.values())))))
        else:
            raise InputError(f"{path} has no array {name!r}: it holds {', '.join(map(repr, arrays)) or 'none'}")
    return given


def split_argument(argument: str) -> tuple[str | None, str]:
    """A name and a path may both hold "=": the longest ending that exists is the path."""
    splits = [(argument[:at], argument[at + 1 :]) for at, character in enumerate(argument) if character == "="]
    if not splits or os.path.exists(argument):
        return None, argument
    name, path = next((split for split in splits if os.path.exists(split[1])), splits[0])
    return name, os.path.expanduser(path)


def _read_file(path: str) -> Mapping[str | None, Array]:
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(_SOUND_MAGIC):
                return {None: np.array(file.read(), object)}
            if not file.peek().startswith((_ARRAY_MAGIC, _ARCHIVE_MAGIC)):
                raise ValueError("it is not a .npy or .npz file")
            content = np.load(file, allow_pickle=False)
            arrays = {None: content} if isinstance(content, np.ndarray) else dict(content)
            if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError("it is an archive of something other than arrays")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy passes on the errors of zipfile, zlib and Python's parser
        raise InputError(f"cannot read {path}: {error}") from None
    return arrays


def to_feeds(given: Iterable[GivenArray], ports: Sequence[Port]) -> dict[str, Any]:
    """A name that is given several times makes a sequence. Unknown names are left for the model to refuse."""
    by_name = {port.name: port for port in ports}
    feeds: dict[str, Any] = {}
    for item in given:
        name = item.name
        if name is None or (name == _UNNAMED_KEY and name not in by_name):
            if len(ports) != 1:
                raise unnamed_input(item.path, ports)
            name = ports[0].name
        port = by_name.get(name)
        if port and item.array.dtype == STRING and port.dtype != STRING:
            raise InputError(f"cannot read {item.path}: it is not a .npy or .npz file")
        array = _from_stored(item.array, port.dtype) if port and port.dtype else item.array
        if port and port.kind.endswith("sequence"):
            feeds.setdefault(name, []).append(array)
        elif name in feeds:
            raise InputError(f"input {name!r} is given twice")
        else:
            feeds[name] = array
    return feeds


def unnamed_input(path: str, ports: Sequence[Port]) -> InputError:
    takes = ", ".join(repr(port.name) for port in ports) or "no inputs"
    return InputError(f"say which input {path} is, as NAME={path}: the model takes {takes}")


def stored_dtype(dtype: DType) -> DType:
    """NumPy's files cannot name the types of `ml_dtypes`, such as bfloat16: a wider type holds their values."""
    if not dtype.type.__module__.startswith("ml_dtypes"):
        return dtype
    return FLOAT32 if is_float(dtype) else INT8


def _from_stored(array: Array, dtype: DType) -> Array:
    if array.dtype != stored_dtype(dtype):
        return array
    converted = array.astype(dtype, copy=False)
    return converted if array.dtype != INT8 or np.array_equal(converted.astype(INT8), array) else array


def standard_input() -> BinaryIO:
    if not sys.stdin:
        raise InputError("standard input is closed: give a file")
    return sys.stdin.buffer


def model_files(name: str) -> list[str]:
    """On this disk, for a task's model."""
    return [os.path.join(name, file) for file in os.listdir(name)] if os.path.isdir(name) else [name]


def check_destination(destination: Path, sources: Iterable[str], suffixes: Sequence[str] = (".npz", ".npy")) -> None:
    """Refuses, before any work is done, a place where the outputs cannot go or would destroy something."""
    if not destination.parent.is_dir():
        raise Error(f"cannot write {destination}: there is no folder {destination.parent}")
    if destination.exists():
        paths = ("/dev/stdin" if source == STANDARD_INPUT else source for source in sources)
        if any(os.path.exists(path) and destination.samefile(path) for path in paths):
            raise Error(f"will not write over {destination}: it is the model or one of its inputs")
        if not destination.is_file():
            raise Error(f"will not write over {destination}: it is not a file")
    check_suffix(destination, suffixes)


def check_room(destination: Path, count: int) -> None:
    """For so many arrays."""
    if _holds_one_array(destination) and count != 1:
        raise Error(f"cannot write {destination}: a .npy file holds one array, not {count}; use .npz")


def _holds_one_array(destination: Path) -> bool:
    return destination.suffix.lower() == ".npy"


def write_outputs(destination: Path, arrays: Mapping[str, Array]) -> None:
    check_room(destination, len(arrays))
    with replacing(destination) as file:
        if _holds_one_array(destination):
            _write_array(file, *arrays.values())
        else:
            _write_archive(file, arrays)


def write_rows(file: IO[bytes], rows: Iterable[Array], width: int) -> None:
    """A .npy file of float32, one row after another. NumPy's header leaves room for any count of them."""

    def write_header(count: int) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(
            file, {"descr": FLOAT32.str, "fortran_order": False, "shape": (count, width)}
        )

    write_header(0)
    write_header(sum(1 for row in rows if file.write(row.tobytes())))


def _write_archive(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Not `numpy.savez`, which takes names as keywords and so cannot store "file" or "allow_pickle"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A NUL would end the entry's name.
            with archive.open(name.replace("\0", r"\x00") + ".npy", "w", force_zip64=True) as entry:
                _write_array(entry, array)


def _write_array(file: IO[bytes], array: Array) -> None:
    np.save(file, array.astype(str if array.dtype == STRING else stored_dtype(array.dtype), copy=False))
