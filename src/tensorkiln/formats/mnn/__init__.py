"""MNN's format. The operators' importers see plain values and decoded weights, not the schema."""

import struct

_ROOT_FIELDS = range(8, 32)
_OPERATORS, _TENSOR_NAMES = 3, 7
_NEAREST_ROOT, _FARTHEST_ROOT = 8, 256


def is_mnn(data: memoryview) -> bool:
    """It has no mark. It starts with the place of its root table, and that table's list of fields comes just before it.

    Only those first bytes count, so a file that is cut short is still known. A protobuf message cannot start with
    them: its second field would have the number 0.
    """
    head = bytes(data[: _FARTHEST_ROOT + 4]).ljust(_FARTHEST_ROOT + 4, b"\0")
    [root] = struct.unpack_from("<I", head)
    if not _NEAREST_ROOT <= root < _FARTHEST_ROOT or root % 4:
        return False
    [length] = struct.unpack_from("<i", head, root)
    if not 0 < length <= root - 4 or length % 2 or length // 2 - 2 not in _ROOT_FIELDS:
        return False
    own_length, size, *places = struct.unpack_from(f"<{length // 2}H", head, root - length)
    return bool(own_length == length and max(places) < size and places[_OPERATORS] and places[_TENSOR_NAMES])
