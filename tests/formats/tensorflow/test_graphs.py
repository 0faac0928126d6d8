"""Frozen graphs, without TensorFlow. `oracle/` compares each operator with TensorFlow's."""

import numpy as np
import onnx
import pytest
from support import saved_models
from support.tensorflow_graphs import (
    MAKERS,
    WEIGHTS,
    constant,
    convolutional,
    cyclic,
    dtype,
    field,
    floats,
    function,
    functional,
    graph,
    listening,
    named_function,
    node,
    placeholder,
    shape,
    tensor,
    wav_file,
)

import tensorkiln
from tensorkiln import InputError, ModelError, UnsupportedError, formats
from tensorkiln.cli import main
from tensorkiln.formats.source import Source

X = placeholder("x", 3)


def load(data, **options):
    return tensorkiln.load(data, backend="reference", **options)


def names(ports):
    return [port.name for port in ports]


def test_ports_are_the_placeholders_and_what_nothing_reads():
    data, feeds = convolutional()
    model = load(data)
    assert [(port.name, port.shape) for port in model.inputs] == [("x", ("x_0", 6, 6, 3))]
    assert names(model.outputs) == ["best", "best:1"]
    results = load(data, outputs=["logits:0", "mean", "best:1"]).run(feeds)
    np.testing.assert_allclose(results["logits:0"], results["mean"] @ floats(5, 16).T, 1e-5)
    np.testing.assert_array_equal(results["best:1"], np.argsort(-results["logits:0"])[:, :2])
    cut = load(data, inputs=["mean:0"]).run({"mean:0": results["mean"]})
    np.testing.assert_array_equal(cut["best:1"], results["best:1"])


def test_leftovers_are_no_ports():
    leftovers = [
        constant("unread", 1),
        node("unused_control_flow_input_1", "Placeholder", dtype=dtype("variant")),
        node("finite", "IsFinite", "x"),
        node("check", "Assert", "finite"),
        node("nothing", "NoOp", "^check", "^unused_control_flow_input_1"),
    ]
    model = load(graph(node("y", "Neg", "x", "^nothing"), X, *leftovers))
    assert (names(model.inputs), names(model.outputs)) == (["x"], ["y"])


def test_an_iterator_gives_inputs():
    batch = node(
        "next", "IteratorGetNext", "data", output_types=[dtype("int32")] * 2, output_shapes=[shape(-1), shape()]
    )
    model = load(graph(node("data", "OneShotIterator"), batch, node("y", "Sub", "next", "next:1")))
    assert model.run({"next": [5, 7], "next:1": 2})["y"].tolist() == [3, 5]


def test_a_cut_behind_an_unknown_operator_takes_the_declared_type():
    odd = node("odd", "Strange", "x", T=dtype("int32"), _output_shapes=[shape(-1, 2)])
    [port] = load(graph(X, odd, node("y", "Neg", "odd")), inputs=["odd"]).inputs
    assert (port.name, port.dtype, port.shape) == ("odd", np.int32, ("odd_0", 2))


def test_an_old_graphs_empty_shape_is_any_shape():
    nodes = placeholder("x"), node("y", "Neg", "x")
    assert [load(graph(*nodes, version=version)).inputs[0].shape for version in (21, 22)] == [None, ()]


@pytest.mark.parametrize(
    ("type_name", "elements", "expected"),
    [
        ("float32", field(5, 1.5) + field(5, 2.0), [1.5, 2, 2]),
        ("int8", field(7, -3), [-3, -3, -3]),
        ("int64", field(10, b"\x01\x80\x01"), [1, 128, 128]),
        ("float16", field(13, 0x3C00), [1, 1, 1]),
        ("bool", b"", [False] * 3),
        ("object", field(8, "a") + field(8, "é"), ["a", "é", "é"]),
    ],
)
def test_a_short_list_repeats_its_last_element(type_name, elements, expected):
    result = load(graph(node("c", "Const", value=tensor(type_name, [3], elements)), node("y", "Identity", "c"))).run({})
    assert (result["y"].dtype, result["y"].tolist()) == (type_name, expected)


def test_channels_may_come_first():
    def network(layout, ordered):
        steps = {"strides": [[1, 2, 1, 1][axis] for axis in ordered], "data_format": layout}
        widths = [width for axis in ordered for width in [(0, 0), (1, 0), (2, 1), (0, 0)][axis]]
        model = load(
            graph(
                placeholder("x", -1, -1, -1, -1),
                constant("w", floats(2, 3, 2, 4)),
                constant("b", floats(4)),
                node("conv", "Conv2D", "x", "w", padding="EXPLICIT", explicit_paddings=widths, **steps),
                node("biased", "BiasAdd", "conv", "b", data_format=layout),
                node("pool", "AvgPool", "biased", ksize=steps["strides"], padding="SAME", **steps),
                node("y", "DepthToSpace", "pool", block_size=2, data_format=layout),
            )
        )
        return model.run({"x": floats(1, 6, 5, 2).transpose(ordered)})["y"].transpose(np.argsort(ordered))

    np.testing.assert_array_equal(network("NCHW", (0, 3, 1, 2)), network("NHWC", (0, 1, 2, 3)))


@pytest.mark.parametrize("make", [cyclic, functional])
def test_loops_branches_and_lists_run_in_machine_code(make):
    model = tensorkiln.load(make()[0])
    assert (names(model.outputs), model.fallbacks) == (["states"], [])
    for rows, turns in ((2, 3), (4, 1), (1, 0)):
        expected = [floats(rows, 3) @ WEIGHTS]
        expected += (np.tanh(expected[-1]) for _ in range(turns - 1))
        states = model.run({"x": floats(rows, 3), "n": turns})["states"]
        np.testing.assert_allclose(states, np.array(expected)[:turns], 1e-5, strict=True)


def test_a_case_out_of_range_takes_the_last_branch():
    operators = ("Neg", "Square", "ZerosLike")
    functions = [function(f"f{name}", ["x"], {"y": "y:y:0"}, node("y", name, "x")) for name in operators]
    case = node("y", "Case", "n", "x", branches=field(1, b"".join(field(9, field(1, f"f{x}")) for x in operators)))
    model = load(graph(placeholder("x"), placeholder("n", type_name="int32"), case, functions=functions))
    assert [model.run({"x": 3.0, "n": n})["y"] for n in (-1, 0, 1, 2, 3)] == [0, -3, 9, 0, 0]


def test_sound_is_cut_to_its_channels_and_filled_with_silence():
    data, feeds = listening()
    results = load(data, outputs=["sound", "sound:1", "power"]).run(feeds)
    sound = np.pad((floats(180, 2) * 3000).astype(np.int16)[:, 0] / 32768, (0, 20))
    np.testing.assert_array_equal(results["sound"][:, 0], sound)
    frames = np.lib.stride_tricks.sliding_window_view(sound, 60)[::40] * np.hanning(61)[:-1]
    np.testing.assert_allclose(results["power"][0], abs(np.fft.rfft(frames, 64)) ** 2, atol=1e-5)
    assert results["sound:1"] == 8000


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"ID3", "lacks the header"),
        (wav_file(floats(9, 1))[:-1], "cut short"),
        (wav_file(floats(9, 1), width=1), "of 8 bits"),
        (wav_file(floats(9, 1), rate=6000), "too low for filters up to 4000 Hz"),
    ],
    ids=["other", "short", "narrow", "slow"],
)
def test_a_bad_sound_is_an_input_error(file, cause):
    with pytest.raises(InputError, match=cause):
        load(listening()[0]).run({"wav": file})


def test_commands_feed_a_sound_file_whole(tmp_path):
    data, feeds = listening()
    (model := tmp_path / "model.pb").write_bytes(data)
    (sound := tmp_path / "sound.wav").write_bytes(feeds["wav"].item())
    for command, *options in (["run", "-o", str(tmp_path / "out.npy")], ["bench", "--runs", "1"]):
        with pytest.raises(SystemExit, match="0"):
            main([command, str(model), str(sound), "--backend", "reference", *options])
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), load(data).run(feeds)["rounded"])


@pytest.mark.parametrize("make", MAKERS)
def test_a_saved_model_gives_the_same_answers(make, tmp_path):
    data, feeds = make()
    (model := load(data)).save(tmp_path / "model.kiln")
    np.testing.assert_equal(load(tmp_path / "model.kiln").run(feeds), model.run(feeds))


def test_the_quantiser_finds_the_layers(tmp_path):
    data, feeds = convolutional()
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.roll(feeds["x"], number))
    tensorkiln.quantize(data, tmp_path / "out.kiln", mode="int8", data=tmp_path)
    got, want = (load(x, outputs=["logits"]).run(feeds)["logits"] for x in (tmp_path / "out.kiln", data))
    assert 0 < abs(got - want).max() < 0.03 * abs(want).max()


def test_the_quantiser_takes_sound_files(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.wav").write_bytes(wav_file(floats(200 + number, 1) * 3000))
    tensorkiln.quantize(listening()[0], tmp_path / "out.kiln", mode="int16", data=tmp_path)
    got, want = (
        load(x, outputs=["logits"]).run(listening()[1])["logits"] for x in (tmp_path / "out.kiln", listening()[0])
    )
    assert 0 < abs(got - want).max() < 0.03 * abs(want).max()


def test_every_gap_is_named():
    nodes = [
        X,
        node("a", "Strange", "x"),
        node("b", "Neg", "a:1", novel=1),
        node("c", "Cast", "x", DstT=dtype("float16"), Truncate=True),
        node("d", "Const", value=tensor("variant", [], b"")),
        node("e", "Identity", "d"),
    ]
    with pytest.raises(
        UnsupportedError, match=r"(?s)^(?=.*Strange node 'a')(?=.*novel)(?=.*Truncate=True)(?=.*variant)"
    ):
        load(graph(*nodes))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (graph(X, node("w", "VariableV2"), node("y", "Add", "x", "w")), "variables, such as 'w'"),
        (graph(node("w", "Placeholder", dtype=dtype("resource")), node("y", "ReadVariableOp", "w")), "variables"),
        (b'# a comment\nnode {\n  name: "x"\n}\n', "in text"),
        (field(1, 1) + field(2, field(2, graph(X))), "SavedModel"),
    ],
    ids=["variable", "resource", "text", "saved"],
)
def test_what_is_not_frozen_is_told_how_to_be(data, cause):
    with pytest.raises(UnsupportedError, match=f"(?s){cause}.*convert_variables_to_constants"):
        load(data)


def test_a_saved_models_folder_is_refused(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(UnsupportedError, match=r"(?s)SavedModel.*convert_variables_to_constants_v2"):
        load(tmp_path)


def _call(callee):
    return node("y", "PartitionedCall", "x", f=named_function(callee))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (convolutional()[0][:700], "not a model, or is cut short"),
        (b"\nSome notes that start with an empty line.\n", "not a model"),
        (graph(X), "not a model"),
        (graph(node("y", "Neg", "x")), "'x' is used but never computed"),
        (graph(X, X), "defined twice"),
        (graph(X, node("y", "Neg", "x:1")), "has 1 results"),
        (graph(node("a", "Neg", "b"), node("b", "Neg", "a")), "depends on itself"),
        (graph(X, node("y", "Exit", "x")), "ends no loop"),
        (graph(X, _call("f")), "which the graph lacks"),
        (graph(X, _call("f"), functions=[function("f", ["x"], {"y": "y:output:0"}, _call("f"))]), "recursive"),
        (graph(node("c", "Const", value=tensor("int32", [2], field(4, b"abc")))), "Const node 'c'.*damaged"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_malformed_file_is_a_model_error(data, cause):
    with pytest.raises(ModelError, match=cause):
        load(data)


def test_a_small_file_cannot_ask_for_much(monkeypatch):
    doubling = [
        function(f"f{n}", ["x"], {"y": "b:y:0"}, node("a", f"f{n + 1}", "x"), node("b", f"f{n + 1}", "a:y:0"))
        for n in range(40)
    ]
    with pytest.raises(UnsupportedError, match="TENSORKILN_NODES"):
        load(graph(X, node("y", "f0", "x"), functions=[*doubling, function("f40", ["x"], {"y": "x"})]))
    monkeypatch.setenv("TENSORKILN_FOLDING_BYTES", "100000")
    for sizes in ([2**40], [20_000] * 2):
        with pytest.raises(UnsupportedError, match="TENSORKILN_FOLDING_BYTES"):
            load(graph(*(node(f"c{at}", "Const", value=tensor("float32", [n], b"")) for at, n in enumerate(sizes))))


@pytest.mark.parametrize("version", [1, 3, 10])
def test_onnx_is_never_taken_for_a_graph(version):
    model = onnx.ModelProto.FromString(saved_models.dense()[0])
    model.ir_version, model.producer_name = version, "node {"
    assert formats.format_of(Source(model.SerializeToString())).name == "ONNX"
