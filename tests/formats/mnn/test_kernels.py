"""What MNN's converter writes in a roundabout way gets the kernels of the original."""

import numpy as np
import pytest
from support.mnn_cases import built, floats
from support.mnn_models import Net

import tensorkiln
from tensorkiln.model.reading import read_program
from tensorkiln.ops.indexing import Gather
from tensorkiln.ops.matmul import MatMul
from tensorkiln.ops.windows import Conv
from tensorkiln.passes.pipeline import common_passes
from tensorkiln.passes.specialise import specialise


def nodes_of(data, kind):
    graph = specialise(read_program(data)).graph
    for each in common_passes():
        each.run(graph)
    return [node for node in graph if isinstance(node.operator, kind)]


@pytest.mark.parametrize("name", ["old_int8", "old_int8_with_zero_points", "new_int8"])
def test_int8_convolutions_are_on_bytes(name):
    operands = {tuple(x.dtype.name for x in node.inputs) for node in nodes_of(built(name)[0], Conv)}
    assert operands == {("uint8", "int8")}


def test_a_convolution_of_single_pixels_is_a_product():
    [node] = nodes_of(built("product_of_open_rows")[0], Conv | MatMul)
    assert isinstance(node.operator, MatMul)


def test_a_one_hot_product_is_a_lookup():
    net, weights = Net(), floats(4, 9, 1, 1)
    is_hot = net.binary("EQUAL", net.input("x", np.int32([[[0], [8], [3]]])), np.arange(9, dtype="i4"))
    rows = net.add("Reshape", [net.add("Cast", [is_hot], "CastParam", to="FLOAT"), [-1, 9, 1, 1]], "Reshape")
    data = net.file(net.conv(rows, weights.shape, weight=weights))
    assert [type(node.operator) for node in nodes_of(data, Gather | MatMul)] == [Gather]
    [result] = tensorkiln.load(data, threads=1).run(net.feeds).values()
    np.testing.assert_array_equal(result, weights.swapaxes(0, 1)[[0, 8, 3]])


@pytest.mark.filterwarnings("ignore:the quantised model is slower")
def test_the_quantiser_takes_a_product_for_one(tmp_path):
    tensorkiln.quantize(built("product_of_open_rows")[0], tmp_path / "small.kiln", mode="dynamic")
    [node] = nodes_of(tmp_path / "small.kiln", Conv | MatMul)
    assert [x.dtype.name for x in node.inputs] == ["uint8", "int8"]


@pytest.mark.filterwarnings("ignore:the quantised model is slower")
def test_the_quantiser_finds_the_layers(tmp_path):
    data, feeds, wanted = built("convolutions")
    (source := tmp_path / "model.mnn").write_bytes(data)
    (samples := tmp_path / "samples").mkdir()
    for name in "ab":
        np.savez(samples / name, **feeds)
    tensorkiln.quantize(source, tmp_path / "small.kiln", samples, max_error=np.inf)
    assert len(nodes := nodes_of(tmp_path / "small.kiln", Conv)) == 3
    assert {node.inputs[1].dtype.name for node in nodes} == {"int8"}
    for name, result in tensorkiln.load(tmp_path / "small.kiln", backend="reference").run(feeds).items():
        np.testing.assert_allclose(result, wanted[name], atol=0.03 * abs(wanted[name]).max())
