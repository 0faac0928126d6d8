"""How a file is known, what it declares, where its weights are, and what is refused."""

import subprocess
import sys

import numpy as np
import pytest
from support import saved_models
from support.mnn_cases import built, codes, conv, floats, picture
from support.mnn_models import Net, compressed, pack, unpack
from support.paths import ROOT

import tensorkiln
from tensorkiln import ModelError, UnsupportedError
from tensorkiln.formats.mnn import is_mnn, schema
from tensorkiln.formats.mnn.flatbuffer import fields


def load(source, **options):
    return tensorkiln.load(source, backend="reference", **options)


def test_other_files_are_not_taken_for_it():
    onnx = saved_models.dense()[0]
    assert is_mnn(memoryview(built("pools")[0]))
    for data in (onnx, onnx[2:], onnx[:30], b"", bytes(300), b"\x20\0\0\0" + bytes(300), b"no model at all" * 30):
        assert not is_mnn(memoryview(data))


def test_a_file_that_is_cut_short_anywhere_is_refused():
    data = built("branches")[0]
    for size in range(1, len(data) - 3, 7):
        with pytest.raises(ModelError, match="cut short"):
            load(data[:size])


def test_ports_are_as_declared_and_outputs_are_what_nothing_reads():
    net = Net("TENSORFLOW")
    x = net.input("x", floats(1, 4, 5, 3), "NHWC", dims=[-1, 4, 5, 3])
    net.constant([1.0])
    net.add("ReLU", [net.convert(x, "NC4HW4")], names=["y"])
    model = load(net.file())
    assert [(port.name, port.shape) for port in (*model.inputs, *model.outputs)] == [
        ("x", ("x_0", 4, 5, 3)),
        ("y", ("x_0", 3, 4, 5)),
    ]


def test_it_is_cut_at_inner_tensors():
    net = Net()
    inner = net.add("ReLU", [net.input("x", floats(3))], names=["inner"])
    data, x = net.file(net.add("UnaryOp", [inner], "UnaryOp", function="NEG", names=["y"])), floats(3)
    np.testing.assert_array_equal(load(data, outputs=["inner"]).run({"x": x})["inner"], x.clip(0))
    np.testing.assert_array_equal(load(data, inputs=["inner"]).run({"inner": x})["y"], -x)


@pytest.fixture
def external(tmp_path):
    """A path, its feeds, and a function that writes the weights and gives the right answer."""
    (at, x), shape = picture(net := Net(), 1, 4, 2, 2), (3, 4, 1, 1)
    form = compressed(q := codes(*shape), [])
    plain = net.conv(at, shape, external=[4, 48, 12])
    packed = net.conv(at, shape, compressed=form | {"buffer": []}, external=[64, form["buffer"].size, 12, 12, 0])
    (path := tmp_path / "model.mnn").write_bytes(net.file(net.binary("ADD", plain, packed)))

    def write(weights):
        scales, bias = np.float32([1, 2, 3]) / 64, floats(3)
        parts = (np.zeros(1, "f4"), weights, bias, form["buffer"], scales, bias)
        path.with_suffix(".mnn.weight").write_bytes(b"".join(part.tobytes() for part in parts))
        return conv(x, weights + q * scales.reshape(3, 1, 1, 1), 2 * bias)

    return path, net.feeds, write


def test_external_weights_are_part_of_the_key_of_the_cache(external):
    path, feeds, write = external
    for factor in (1, -2):
        want = write(factor * floats(3, 4, 1, 1))
        [result] = tensorkiln.load(path, threads=1, cache=True).run(feeds).values()
        np.testing.assert_allclose(result, want, atol=1e-5)


def test_external_weights_must_be_whole_and_in_the_folder(external):
    path, _, write = external
    with pytest.raises(ModelError, match=r"model\.mnn\.weight"):
        load(path)
    write(floats(1))
    with pytest.raises(ModelError, match="lie outside"):
        load(path)
    with pytest.raises(ModelError, match="not from bytes"):
        load(path.read_bytes())
    net = unpack(path.read_bytes())
    net["nodes"][1]["external_path"] = "../other.weight"
    path.write_bytes(pack(net))
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path)


def test_every_gap_is_named_at_once():
    at, _ = picture(net := Net(), 1, 2, 4, 4)
    outputs = [
        net.add("Svd", [at]),
        net.add("Extra", [at], "Extra", type="Mystery"),
        net.add("While", [at], "LoopParam"),
        net.add("UnaryOp", [at], "UnaryOp", function="ERFINV"),
        net.add("ArgMax", [at], "ArgMax", axis=1, out_max_val=1),
        net.add("Interp", [at], "Interp", resize_type=2, transform="TensorflowCropAndResize"),
        net.add("Cast", [at], "CastParam", to="STRING"),
        net.conv(at, (2, 2, 1, 1), compressed=compressed(codes(2, 2), [1, 1], has_scale_int=True)),
    ]
    with pytest.raises(UnsupportedError) as refusal:
        load(net.file(*outputs))
    for name in ("Svd", "Mystery", "LoopParam", "ERFINV", "out_max_val", "CropAndResize", "STRING", "has_scale_int"):
        assert name in str(refusal.value)


def test_int8_data_whose_scale_is_lost_is_refused():
    net = Net("TFLITE")
    y = net.conv(net.input("x", codes(1, 2, 2, 2)), (2, 2, 1, 1), compressed=compressed(codes(2, 2), [1, 1]))
    with pytest.raises(UnsupportedError, match="whose scale the file does not have"):
        load(net.file(net.describe(y, 0.5)))


def test_tensors_are_rounded_only_around_operators_that_run_in_integers():
    net = Net()
    at = net.describe(net.input("x", x := np.float32([0.3, 9])), 0.25)
    plain, coded = net.add("Eltwise", [at, at], "Eltwise", type="SUM"), net.binary("ADD", at, at)
    results = load(net.file(net.describe(plain, 1 / 16), net.describe(coded, 1 / 16))).run({"x": x})
    assert [result.tolist() for result in results.values()] == [[0.5, 18], [0.5, 127 / 16]]


def test_a_field_of_a_newer_schema_is_refused(monkeypatch):
    net = Net()
    y = net.add("ReLU", [net.input("x", floats(2))], "Relu", later=1)
    with monkeypatch.context() as patch:
        patch.setitem(schema.TABLES, "Relu", "slope:f4 later:i4")
        fields.cache_clear()
        data = net.file(y)
    fields.cache_clear()
    with pytest.raises(UnsupportedError, match=r"newer MNN.*field 1 of Relu"):
        load(data)


def test_limits():
    at, _ = picture(net := Net(), 1, 2, 1, 1)
    y = net.conv(at, (2**15, 2, 1, 1), compressed={"index": [0], "alpha": [1], "weight_size": 2**31})
    with pytest.raises(UnsupportedError, match="TENSORKILN_FOLDING_BYTES"):
        load(net.file(y))
    endless = unpack(built("branches")[0])
    endless["subgraphs"][0]["nodes"].append(endless["nodes"][-1])
    with pytest.raises(ModelError, match="recursive"):
        load(pack(endless))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need /proc")
def test_seeded_damage_finds_nothing():
    command = [sys.executable, ROOT / "scripts/fuzz_readers.py", "mnn", "--count", "200", "--reference", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(outcome in done.stdout for outcome in ("answer", "ModelError", "UnsupportedError"))
