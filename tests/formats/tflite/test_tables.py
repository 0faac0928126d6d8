"""Hash tables."""

import numpy as np
import pytest
from support.onnx_models import assert_saved_gives
from support.peers import run_litert
from support.tflite_models import Operator, Subgraph, Tensor, make_model, result, schema

import tensorkiln

WORDS, NUMBERS = np.array(["cat", "dog", "cat", "émeu"], object), np.int64([7, -2, 9, 7])


def tensor(array):
    if array.dtype != object:
        return Tensor(array)
    encoded = [word.encode() for word in array.flat]
    ends = np.cumsum([4 * (len(encoded) + 2), *map(len, encoded)])
    return Tensor(array, dtype="STRING", data=np.int32([len(encoded), *ends]).tobytes() + b"".join(encoded))


def table_model(keys, values, wanted, default, imported=1):
    def table(number):
        types = {"key_dtype": type_name(keys), "value_dtype": type_name(values)}
        handle = result("RESOURCE", shape=(1,))
        return handle, Operator("HASHTABLE", [], [handle], schema("HashtableOptions", table_id=number, **types))

    def type_name(array):
        return "STRING" if array.dtype == object else "INT64"

    (handle, make), (first, make_first) = table(1), table(imported)
    fed, outputs = tensor(wanted), [result(type_name(values)), result(np.int64)]
    steps = [
        Operator("CALL_ONCE", [], [], schema("CallOnceOptions", init_subgraph_index=1)),
        make,
        Operator("HASHTABLE_FIND", [handle, fed, tensor(default)], outputs[:1]),
        Operator("HASHTABLE_SIZE", [handle], outputs[1:]),
    ]
    filling = Subgraph([make_first, Operator("HASHTABLE_IMPORT", [first, tensor(keys), tensor(values)], [])], [], [])
    return make_model(Subgraph(steps, [fed], outputs), filling)


def test_words_become_numbers():
    model, feeds = table_model(WORDS, NUMBERS, np.array([["émeu", "cat"], ["", "dog"]], object), np.int64([-1]))
    encoded = np.char.encode(feeds["input0"].astype(str))
    assert_saved_gives(model, feeds, run_litert(model, {"input0": encoded}), compiled=True)


def test_numbers_become_words():
    model = table_model(NUMBERS, WORDS, np.int64([7, 3, -2]), np.array("?", object))
    assert_saved_gives(*model, [np.array(["cat", "?", "dog"], object), np.int64([3])])


def test_a_table_that_nothing_fills():
    with pytest.raises(tensorkiln.UnsupportedError, match="before constants are imported"):
        tensorkiln.load(table_model(NUMBERS, WORDS, NUMBERS, WORDS[:1], imported=2)[0])
