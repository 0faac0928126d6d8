"""What the flatbuffer "TFLITE_METADATA" says about the inputs and the classes, with the files that are zipped behind.

Its schema is TFLite Support's `metadata_schema.fbs`.
"""

from __future__ import annotations

import io
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.flatbuffer import File, unpacking
from tensorkiln.ir.program import INPUTS_KEY, LABELS_KEY

_NAME = b"TFLITE_METADATA"
# Where each field's offset lies in its table's vtable.
_SUBGRAPHS, _INPUTS, _CONTENT, _PROCESS_UNITS = 10, 8, 10, 12
_MEMBER_TYPE, _MEMBER, _MEAN, _DEVIATION, _SAMPLE_RATE = 4, 6, 4, 6, 4
_OUTPUTS, _FILES, _FILE_NAME, _FILE_TYPE = 10, 16, 4, 8
_NORMALIZATION, _AUDIO, _LABEL_TYPES = 1, 4, (2, 3)
_ULTRALYTICS_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json")
_MOST_ATTACHED_BYTES, _ARCHIVE_END = 1 << 24, b"PK\x05\x06"


def read_metadata(file: File, subgraph: int, inputs: Sequence[str]) -> dict[str, str]:
    """As a program's metadata. The model runs without it, so damage is no error."""
    described, label_files = {}, []
    try:
        with unpacking("the model's metadata"):
            for entry in [entry for entry in file.model.metadata or () if entry.name == _NAME][:1]:
                data = file.buffer(entry.buffer)
                root = Table(data, encode.Get(packer.uoffset, data, 0))
                for own in list(_tables(root, _SUBGRAPHS))[subgraph : subgraph + 1]:
                    tensors = zip(inputs, _tables(own, _INPUTS), strict=False)
                    described = {name: facts for name, tensor in tensors if (facts := _facts(tensor))}
                    label_files = [name for tensor in _tables(own, _OUTPUTS) for name in _label_files(tensor)]
    except ModelError as error:
        warnings.warn(str(error), stacklevel=1)
    return _attached(file.data, label_files) | ({INPUTS_KEY: json.dumps(described)} if described else {})


def _label_files(tensor: Table) -> Iterator[str]:
    for each in _tables(tensor, _FILES):
        if each.GetSlot(_FILE_TYPE, 0, number_types.Int8Flags) in _LABEL_TYPES and (offset := each.Offset(_FILE_NAME)):
            yield each.String(each.Pos + offset).decode(errors="replace")


def _attached(content: memoryview, label_files: Sequence[str]) -> dict[str, str]:
    """The labels, and what Ultralytics writes into an ONNX file's properties."""
    if content[-22:-18] != _ARCHIVE_END:
        return {}
    import zipfile

    try:
        archive = zipfile.ZipFile(io.BytesIO(content[-_MOST_ATTACHED_BYTES:]))
        names = [each.filename for each in archive.infolist() if each.file_size <= _MOST_ATTACHED_BYTES]
        own = [json.loads(archive.read(name)) for name in _ULTRALYTICS_FILES if name in names]
        found = {key: str(value) for settings in own for key, value in settings.items()}
        labels = next(filter(names.__contains__, label_files), None)
        return found | ({LABELS_KEY: archive.read(labels).decode("utf-8-sig")} if labels else {})
    except Exception as error:  # zipfile passes on the errors of its decompressors
        warnings.warn(f"the files that are attached to the model are damaged: {error}", stacklevel=1)
        return {}


def _facts(tensor: Table) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for unit in _tables(tensor, _PROCESS_UNITS):
        if options := _member(unit, _NORMALIZATION):
            scale = [1 / deviation for deviation in _floats(options, _DEVIATION)]
            facts |= {"mean": _floats(options, _MEAN), "scale": scale}
    audio = (content := _table(tensor, _CONTENT)) and _member(content, _AUDIO)
    if audio and (rate := audio.GetSlot(_SAMPLE_RATE, 0, number_types.Uint32Flags)):
        facts["sample_rate"] = rate
    return facts


def _table(parent: Table, slot: int) -> Table | None:
    return Table(parent.Bytes, parent.Indirect(parent.Pos + offset)) if (offset := parent.Offset(slot)) else None


def _member(parent: Table, kind: int) -> Table | None:
    """Of the union that is a table's first field."""
    return _table(parent, _MEMBER) if parent.GetSlot(_MEMBER_TYPE, 0, number_types.Uint8Flags) == kind else None


def _positions(parent: Table, slot: int) -> range:
    """Of a vector's elements, which take four bytes each."""
    if not (offset := parent.Offset(slot)):
        return range(0)
    return range(start := parent.Vector(offset), start + 4 * parent.VectorLen(offset), 4)


def _tables(parent: Table, slot: int) -> Iterator[Table]:
    return (Table(parent.Bytes, parent.Indirect(position)) for position in _positions(parent, slot))


def _floats(parent: Table, slot: int) -> list[float]:
    return [parent.Get(number_types.Float32Flags, position) for position in _positions(parent, slot)]
