"""`inputs=` makes inner tensors the inputs."""

import pickle

import numpy as np
import onnx
import pytest
from support.media import needs_zoo, zoo_model

from tensorkiln import ModelError, UnsupportedError, load

X = np.array([[-1, 2, 3]], np.float32)


def model(first="Relu", declared=""):
    text = f"""
        <ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
        cut (float[n, 3] x, float[n, 3] b) => (float[n, 3] y) {declared} {{
            r = {first}(x)
            s = Add(r, r)
            y = Mul(s, b)
        }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def described(loaded):
    return [(port.name, port.dtype, port.shape) for port in loaded.inputs]


def test_the_inputs_that_are_still_needed_stay(tmp_path):
    cut = load(model(), inputs=["r"])
    assert described(cut) == [("r", np.float32, ("n", 3)), ("b", np.float32, ("n", 3))]
    cut.save(tmp_path / "cut.kiln")
    for each in (cut, pickle.loads(pickle.dumps(cut)), load(tmp_path / "cut.kiln", "reference")):
        np.testing.assert_array_equal(each.run({"r": X, "b": X})["y"], 2 * X * X)


def test_both_ends_and_a_shape():
    cut = load(model(), "reference", inputs="r", outputs=["s"], shapes={"r": (2, 5)})
    assert described(cut) == [("r", np.float32, (2, 5))]
    np.testing.assert_array_equal(cut.run({"r": np.ones((2, 5), np.float32)})["s"], np.full((2, 5), 2))


@pytest.mark.parametrize(
    ("declared", "inputs", "dtype", "shape"),
    [
        ("<int32[k, 3] r>", ["r"], np.int32, ("k", 3)),
        ("", ["r"], np.float32, None),
        ("", {"r": np.int64}, np.int64, None),
    ],
)
def test_an_unknown_operator_is_cut_off(declared, inputs, dtype, shape):
    with pytest.raises(UnsupportedError, match="Front"):
        load(source := model("acme.Front", declared), "reference")
    cut = load(source, "reference", inputs=inputs, outputs=["s"])
    assert described(cut) == [("r", dtype, shape)]
    np.testing.assert_array_equal(cut.run({"r": X.astype(dtype)})["s"], 2 * X.astype(dtype), strict=True)


def test_the_cache_tells_cuts_apart(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model())
    for name, factor in (("r", 2), ("s", 1), ("r", 2)):
        np.testing.assert_array_equal(load(path, inputs=[name]).run({name: X, "b": X})["y"], factor * X * X)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["q"], "does not have"),
        (["r", "s"], "'r', which no output depends on"),
        ([], "no tensor"),
        (3, "list of names"),
    ],
)
def test_refusals(inputs, message):
    with pytest.raises(ModelError, match=message):
        load(model(), "reference", inputs=inputs)


@needs_zoo
def test_the_halves_of_a_quantised_model_make_the_whole():
    from tensorkiln.model.reading import read_program

    program = read_program(path := zoo_model("kws_int8"))
    middle, [port] = list(program.graph)[3].outputs[0], program.inputs
    [name] = [name for name, value in program.tensors.items() if value is middle]
    feeds = {port.name: np.random.default_rng(0).integers(-128, 128, [1, *port.shape[1:]], np.int8)}
    second = load(path, "reference", inputs=[name])
    assert second.inputs[0].scale
    np.testing.assert_equal(
        second.run(load(path, "reference", outputs=[name]).run(feeds)), load(path, "reference").run(feeds)
    )
