"""Ports, signatures, ways of storing weights, and damaged files."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from support.tflite_models import (
    Operator,
    Subgraph,
    Tensor,
    assert_gives,
    assert_like_litert,
    assert_like_onert,
    floats,
    integers,
    make_model,
    member,
    model_object,
    pack,
    result,
    schema,
    single_operator,
)

import tensorkiln
from tensorkiln.model.reading import read_program

WEIGHTS = integers(np.int8, 4, 3, 3, 2, within=127)
FEEDS = {"image": integers(np.int8, 1, 5, 5, 2)}


def small_network():
    """Its tensors are the input, the output, the weights, the bias and the features."""
    x, y = Tensor(FEEDS["image"], 0.5, -3, open_axes=(0,), name="image"), result(np.int8, 1 / 256, -128)
    features = Tensor(None, 8.0, 2, dtype=np.int8, name="features")
    operands = [x, Tensor(WEIGHTS, [0.1, 0.2, 0.3, 0.4]), Tensor(np.int32([1, 2, 3, 4]), [0.05, 0.1, 0.15, 0.2])]
    conv = Operator("CONV_2D", operands, [features], schema("Conv2DOptions", stride_h=1, stride_w=1))
    return model_object(Subgraph([conv, Operator("LOGISTIC", [features], [y])], [x], [y]))


def run(model, feeds=FEEDS, **options):
    return tensorkiln.load(model, backend="reference", **options).run(feeds)


def test_ports_keep_their_names_types_open_sizes_and_scales():
    model = tensorkiln.load(pack(small_network()))
    described = [(p.name, p.dtype, p.shape, p.scale, p.zero_point) for p in model.inputs + model.outputs]
    assert described[0] == ("image", np.int8, ("image_0", 5, 5, 2), 0.5, -3)
    assert described[1] == ("output0", np.int8, ("image_0", 5, 5, 4), 1 / 256, -128)
    assert model.run({"image": integers(np.int8, 3, 5, 5, 2)})["output0"].shape == (3, 5, 5, 4)
    [inner] = tensorkiln.load(pack(small_network()), outputs=["features"]).outputs
    assert (inner.dtype, inner.scale, inner.zero_point) == (np.int8, 8.0, 2)
    [plain] = tensorkiln.load(single_operator("RELU", floats(2))[0]).inputs
    assert (plain.scale, plain.zero_point) == (None, None)


def test_inspect_shows_scales_and_imports_no_onnx(tmp_path):
    path = tmp_path / "misnamed.onnx"
    path.write_bytes(pack(small_network()))
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "inspect", path]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scale 0.5, zero point -3" in shown.stdout
    assert "onnx" not in {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    [port] = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)["inputs"]
    assert (port["scale"], port["zero_point"]) == (0.5, -3)


def test_a_signature_chooses_the_subgraph():
    def entry(name):
        x, y = Tensor(floats(2), name=f"{name}_x"), result()
        return Subgraph([Operator(name, [x, 3.0], [y])], [x], [y])

    model, x = model_object(entry("ADD"), entry("MUL")), np.float32([1, 2])
    model.signatureDefs = [schema("SignatureDef", signature_key=key, subgraph_index=at) for at, key in enumerate("ab")]
    assert run(pack(model), {"ADD_x": x})["output0"].tolist() == [4, 5]
    assert run(pack(model), {"MUL_x": x}, signature="b")["output0"].tolist() == [3, 6]
    with pytest.raises(tensorkiln.ModelError, match="'c', but the model has 'a', 'b'"):
        tensorkiln.load(pack(model), signature="c")


def test_tensors_of_one_name_stay_apart():
    a, b, y = Tensor(floats(2), name="x"), Tensor(floats(2), name="x"), result()
    model, _ = make_model(Subgraph([Operator("SUB", [a, b], [y])], [a, b], [y]))
    assert_gives(model, {"x": np.float32([5, 5]), "x_1": np.float32([1, 2])}, [np.float32([4, 3])])


def test_circle_is_read_by_the_same_importers():
    options = schema("Conv2DOptions", stride_h=1, stride_w=1, fused_activation_function="RELU")
    operands, output = (floats(1, 5, 5, 2), floats(4, 3, 3, 2), floats(4)), result(shape=(1, 5, 5, 4))
    assert_like_onert(*single_operator("CONV_2D", *operands, outputs=output, options=options, is_circle=True))


@pytest.mark.slow
def test_weights_past_two_gigabytes_are_views_of_the_file(tmp_path):
    model, path, offset = small_network(), tmp_path / "large.tflite", 2**32 + 64
    model.buffers[1] = schema("Buffer", offset=offset, size=WEIGHTS.nbytes)
    with path.open("wb") as file:
        file.write(pack(model))
        file.seek(offset)
        file.write(WEIGHTS.tobytes())
    np.testing.assert_equal(run(path), run(pack(small_network())))
    weights = read_program(path).tensors["tensor2"].constant
    assert not weights.flags.writeable and not weights.flags.owndata


def sparse(dense, block):
    """A matrix as compressed rows of blocks of `block` columns."""
    blocks = dense.reshape(len(dense), -1, block)
    kept = blocks.any(-1)
    vectors = {"segments": np.r_[0, kept.sum(1).cumsum()], "indices": kept.nonzero()[1]}
    fields = {f"array_{key}": schema("Uint16Vector", values=x.tolist()) for key, x in vectors.items()}
    fields |= {f"array_{key}_type": member("SparseIndexVector", "Uint16Vector") for key in vectors}
    levels = [{"dense_size": len(dense)}, {"format": 1, **fields}, {"dense_size": block}][: 2 + (block > 1)]
    sparsity = schema(
        "SparsityParameters",
        traversal_order=list(range(len(levels))),
        block_map=[1] * (block > 1),
        dim_metadata=[schema("DimensionMetadata", **level) for level in levels],
    )
    return Tensor(dense, data=blocks[kept].tobytes(), fields={"sparsity": sparsity})


def sparse_network(block):
    x, half, weights, y = Tensor(floats(2, 8)), result(np.float16), result(), result()
    dense = (floats(5, 8) * (floats(5, 2) > 0).repeat(4, 1)).astype(np.float16)
    operators = [Operator("DENSIFY", [sparse(dense, block)], [half]), Operator("DEQUANTIZE", [half], [weights])]
    return make_model(Subgraph([*operators, Operator("FULLY_CONNECTED", [x, weights, None], [y])], [x], [y]))


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_float16_weights(block):
    assert_like_litert(*sparse_network(block))


@pytest.mark.parametrize(
    ("part", "field", "content", "complaint"),
    [
        ("conv", "inputs", [0, 99, 3], "tensor 99"),
        ("conv", "inputs", [0, -2, 3], "tensor -2"),
        ("conv", "inputs", [0], "weights"),
        ("conv", "inputs", [4, 2, 3], "never computed"),
        ("conv", "outputs", [0], "defined twice"),
        ("conv", "outputs", [-1], "tensor -1"),
        ("conv", "opcodeIndex", 7, "operator code 7"),
        ("conv", "builtinOptions", schema("Conv2DOptions"), "strides"),
        ("subgraph", "outputs", [5], "tensor 5"),
        ("subgraph", "outputs", [], "no outputs"),
        ("weights", "buffer", 9, "buffer 9"),
        ("weights", "buffer", 0, "never computed"),
        ("weights", "shape", [4, 3, 3, 3], "72 bytes"),
        ("weights", "shape", [4, 3, 3, 1], "72 bytes"),
        ("weights", "shape", [4, 3, -3, -2], "its shape"),
        ("weights", "quantization", schema("QuantizationParameters", scale=[1, 2]), "2 scales"),
        ("weights", "quantization", schema("QuantizationParameters", scale=[1], zero_point=[200]), "zero points"),
        ("buffer", "offset", 10**6, "outside the file"),
        ("model", "subgraphs", [], "no subgraph"),
    ],
)
def test_wrong_indices_and_sizes_are_model_errors(part, field, content, complaint):
    model = small_network()
    [subgraph] = model.subgraphs
    parts = {"model": model, "subgraph": subgraph, "buffer": model.buffers[1]}
    setattr((parts | {"conv": subgraph.operators[0], "weights": subgraph.tensors[2]})[part], field, content)
    with pytest.raises(tensorkiln.ModelError, match=complaint):
        run(pack(model))


def test_a_file_that_is_cut_short_is_a_model_error():
    whole = pack(small_network())
    for length in range(8, len(whole) - 4, 13):
        with pytest.raises(tensorkiln.ModelError):
            run(whole[:length])


@pytest.mark.parametrize("whole", [pack(small_network()), sparse_network(4)[0]], ids=["quantised", "sparse"])
def test_a_changed_byte_raises_nothing_but_our_errors(whole):
    refused, random = 0, np.random.default_rng(0)
    for position in random.integers(len(whole), size=400):
        damaged = bytearray(whole)
        damaged[position] = random.choice([0, 1, 127, 255, random.integers(256)])
        with contextlib.suppress(tensorkiln.UnsupportedError):
            try:
                tensorkiln.load(damaged, backend="reference")
            except tensorkiln.ModelError:
                refused += 1
    assert refused > 100
