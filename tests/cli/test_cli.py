import io
import json
import os
import re
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node
from support.links import link_or_skip
from support.onnx_models import BACKENDS, assert_like_onnxruntime, assert_same, make_model, value_info

import tensorkiln
from tensorkiln.cli import files, main, terminal

X = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHTS = np.linspace(-1, 1, 20, dtype=np.float32).reshape(4, 5)
DIGITS = resources.files("tensorkiln.cli").joinpath("digits.onnx")


def write_model(path, *arguments, **options):
    Path(path).write_bytes(make_model(*arguments, **options))


def write_identities(names, array):
    write_model("model.onnx", [make_node("Identity", ["x"], [name]) for name in names], {"x": array}, names)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds dense.onnx, which is relu(x @ weights), and difference.onnx, which is a - b."""
    monkeypatch.chdir(tmp_path)
    nodes = [make_node("MatMul", ["x", "weights"], ["product"]), make_node("Relu", ["product"], ["y"])]
    write_model("dense.onnx", nodes, {"x": X}, ["y"], {"weights": WEIGHTS}, open_axes={"x": [0]})
    model = onnx.load_from_string(make_model([make_node("Sub", ["a", "b"], ["y"])], {"a": X, "b": X}, ["y"]))
    for info in model.graph.input:
        for dim, name in zip(info.type.tensor_type.shape.dim, ("batch", "length"), strict=True):
            dim.dim_param = name
    onnx.save(model, "difference.onnx")
    np.save("x.npy", X)
    np.save("ones.npy", np.ones_like(X))
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a command line, on the reference backend unless it names another, and checks its exit status."""

    def call(line, *more, status=0):
        name, *arguments = line.split()
        with pytest.raises(SystemExit) as stopped:
            main([name, "--backend", "reference", *arguments, *more])
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        assert status or not err
        return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out, parse_constant=pytest.fail))

    return call


def test_the_package_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "tensorkiln", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"tensorkiln {tensorkiln.__version__}\n")


# run


@pytest.mark.parametrize("backend", BACKENDS)
def test_run_prints_a_summary_and_writes_the_outputs(command, backend):
    expected = np.maximum(X @ WEIGHTS, 0)
    printed = command(f"run dense.onnx x.npy -o out.npz --backend {backend} --threads 1").out
    numbers = re.fullmatch(r"y  float32\[3, 5\]  min (\S+), max (\S+), mean (\S+)\n", printed).groups()
    assert list(map(float, numbers)) == pytest.approx([expected.min(), expected.max(), expected.mean()], rel=1e-4)
    assert_same(np.load("out.npz")["y"], expected)


@pytest.mark.parametrize(
    "inputs", ["b=ones.npy a=x.npy", "both.npz", "a=both.npz b=b=1.npy", "a=lone.npz b=ones.npy", "a.npz b=ones.npy"]
)
def test_inputs_are_matched_by_name(command, inputs):
    np.savez("both.npz", b=np.ones_like(X), a=X)
    np.savez("lone.npz", X)
    np.savez("a.npz", a=X)
    np.save("b=1.npy", np.ones_like(X))
    command(f"run difference.onnx {inputs} -o out.npy")
    assert_same(np.load("out.npy"), X - 1)


def test_load_options_reach_the_model(command):
    [output] = command("run dense.onnx x.npy --output-tensor product --json").json()["outputs"]
    assert (output["name"], output["shape"]) == ("product", [3, 5])
    assert output["min"] == pytest.approx((X @ WEIGHTS).min())
    assert "(2, 4) is expected" in command("run dense.onnx x.npy --shape x=2,4", status=1).err
    assert "NAME=1,3,224,224" in command("run dense.onnx x.npy --shape x=2,four", status=2).err


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array([1.5, np.nan, -np.inf], np.float32), "float32[3]  [1.5, nan, -inf]"),
        (np.array([np.nan, np.inf, *range(10)]), "float64[12]  min 0, max 9, mean 4.5, 1 NaN, 1 infinite"),
        (np.full(11, np.nan, np.float16), "float16[11]  11 NaN"),
        (np.array(2**62 + 1), f"int64[]  [{2**62 + 1}]"),
        (np.arange(12) < 3, "bool[12]  min False, max True, mean 0.25"),
        (np.zeros((0, 2), np.int8), "int8[0, 2]  []"),
        (np.array(["a", "é"], object), "string[2]  ['a', 'é']"),
        (np.array(["a"] * 11, object), "string[11]  ['a', ...]"),
        (np.array([1.5, 2], ml_dtypes.bfloat16), "bfloat16[2]  [1.5, 2]"),
    ],
)
def test_every_kind_of_array_is_read_summarised_and_written(command, array, text):
    write_identities(["y"], array)
    stored = array.astype({"object": str, "bfloat16": np.float32}.get(array.dtype.name, array.dtype))
    np.save("in.npy", stored)
    assert command("run model.onnx in.npy -o out.npz").out == f"y  {text}\n"
    np.testing.assert_array_equal(np.load("out.npz")["y"], stored, strict=True)
    assert command("run model.onnx in.npy --json").json()["outputs"][0]["shape"] == list(array.shape)


def test_a_sequence_is_read_and_written_as_its_elements(command):
    model = onnx.load_from_string(make_model([make_node("Identity", ["x"], ["y"])], {}, ["y"]))
    model.graph.input.append(onnx.helper.make_tensor_sequence_value_info("x", onnx.TensorProto.FLOAT, None))
    onnx.save(model, "model.onnx")
    command("run model.onnx x=x.npy x=ones.npy -o out.npz")
    assert {name: array.sum() for name, array in np.load("out.npz").items()} == {"y[0]": 66, "y[1]": 12}


def test_any_output_name_is_stored_and_printed_as_text(command):
    names = ["file", "allow_pickle", "/model/../out:0", "[bold]y[/red]", "\x1b[2Jtwo\nlines", "名前"]
    write_identities(names, X)
    for printed in (command("run model.onnx x.npy -o out.npz").out, command("inspect model.onnx").out):
        assert "[bold]y[/red]" in printed
        assert r"\x1b[2Jtwo\nlines" in printed
        assert "\x1b" not in printed
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == dict.fromkeys(names, X.tolist())
    assert [output["name"] for output in command("run model.onnx x.npy --json").json()["outputs"]] == names


@pytest.mark.parametrize("destination", ["dense.onnx", "./x.npy", "link.npz", "difference.onnx", ".", "none/out.npz"])
def test_outputs_destroy_nothing(command, folder, destination):
    if destination == "link.npz":
        link_or_skip(destination, "dense.onnx")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "write" in command(f"run dense.onnx x=x.npy -o {destination}", status=1).err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("run none.onnx x.npy -o out.json", "name it out.npz"),
        ("run none.onnx x.npy -o empty.csv", "name it empty.npz"),
        ("run none.onnx x.npy -o out", "name it out.npz"),
        ("convert dense.onnx -o small.onnx", "name it small.kiln"),
        ("quantize dense.onnx -o small.tflite", "name it small.kiln"),
        ("quantize dense.onnx -o small.kiln --report report.json", "name it report.html"),
        ("profile none.onnx --trace trace.html", "name it trace.json"),
        ("batch dense.onnx x.npy -o results.csv", "a folder of Parquet, so name it results"),
    ],
)
def test_a_name_must_say_what_is_written(capsys, folder, line, fix):
    Path("empty.csv").touch()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit, match="1"):
        main(line.split())
    assert fix in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_suffix_in_capitals_says_the_same(command):
    command("run difference.onnx a=x.npy b=ones.npy -o OUT.NPY")
    assert_same(np.load("OUT.NPY"), X - 1)


def test_a_failed_write_keeps_the_old_file(command, folder, monkeypatch):
    def fill_the_disk(file, array):
        file.write(b"partial")
        raise OSError(28, "No space left on device")

    Path("out.npz").write_bytes(b"old")
    before = set(folder.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(files, "_write_array", fill_the_disk)
        assert "out.npz: No space left" in command("run dense.onnx x.npy -o out.npz", status=1).err
    assert (Path("out.npz").read_bytes(), set(folder.iterdir())) == (b"old", before)
    command("run dense.onnx x.npy -o out.npz")
    assert list(np.load("out.npz")) == ["y"]
    assert os.stat("out.npz").st_mode == os.stat("x.npy").st_mode


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.onnx x.npy", "cannot read none.onnx: "),
        ("inspect x.npy", "x.npy is not a model"),
        ("run dense.onnx", "'x' is missing"),
        ("run dense.onnx none.npy", "none.npy: No such file"),
        ("run dense.onnx dense.onnx", "not a .npy or .npz file"),
        ("run dense.onnx cut.npy", "cannot read cut.npy"),
        ("run dense.onnx cut.npz", "cannot read cut.npz"),
        ("run dense.onnx pickled.npy", "cannot read pickled.npy"),
        ("run dense.onnx doubles.npy", "float64, where float32 is expected"),
        ("run dense.onnx z=x.npy", "no input 'z'"),
        ("run dense.onnx x.npy x=ones.npy", "'x' is given twice"),
        ("run dense.onnx x=pair.npz", "no array 'x': it holds 'a', 'b'"),
        ("run difference.onnx x.npy ones.npy", "NAME=x.npy: the model takes 'a', 'b'"),
        ("run dense.onnx x.npy --output-tensor y --output-tensor product -o out.npy", "one array, not 2"),
        ("run dense.onnx x.npy --threads 0", "threads=0"),
        ("run dense.onnx x.npy --precision f8", "precision='f8'"),
        ("bench dense.onnx --backend abacus", "backend='abacus'"),
        ("inspect dense.onnx --after lunch", "no pass 'lunch': --after takes import"),
    ],
)
def test_a_mistake_gives_one_line(command, line, message):
    np.save("doubles.npy", X.astype(np.float64))
    np.save("pickled.npy", np.array([{}]))
    np.savez("pair.npz", a=X, b=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("cut.npz").write_bytes(Path("pair.npz").read_bytes()[:-50])
    result = command(line, status=1)
    assert not result.out
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", result.err)


# inspect


def test_inspect_counts_operators_parameters_and_flops(command):
    assert command("inspect dense.onnx --json").json() == {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["x_0", 4]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": ["x_0", 5]}],
        "operators": {"MatMul": 1, "Relu": 1},
        "parameters": 20,
        "parameter_bytes": 80,
        "flops": "40*x_0",
        "problem": None,
    }
    assert command("inspect dense.onnx x.npy --json").json()["flops"] == 120
    assert re.search(r"FLOPs +40,000\n", command("inspect dense.onnx --shape x=1000,4").out)


def test_inspect_counts_the_flops_of_the_branch_taken(command):
    def branch(node):
        return make_graph([node], "branch", [], [value_info(node.output[0], X)])

    branches = {
        "then_branch": branch(make_node("MatMul", ["x", "square"], ["product"])),
        "else_branch": branch(make_node("Relu", ["x"], ["positive"])),
    }
    feeds = {"x": X, "choice": np.array(True)}
    write_model("model.onnx", [make_node("If", ["choice"], ["y"], **branches)], feeds, ["y"], {"square": X.T @ X})
    report = command("inspect model.onnx --json").json()
    assert (report["operators"], report["parameters"]) == ({"If": 1, "MatMul": 1, "Relu": 1}, 16)
    assert report["flops"].startswith("96*")


def test_inspect_shows_what_it_can_of_an_unsupported_model(command):
    nodes = [make_node("Mystery\x1b[0m", ["x"], ["z"], domain="nobody"), make_node("MatMul", ["z", "weights"], ["y"])]
    write_model("model.onnx", nodes, {"x": X}, ["y"], {"weights": WEIGHTS})
    result = command("inspect model.onnx", status=1)
    assert re.search(r"x +float32\[3, 4\].*MatMul +1.*parameters +20.*FLOPs +unknown", result.out, re.DOTALL)
    assert r"Mystery\x1b[0m node 'z'" in result.err
    assert "Mystery" in command("inspect model.onnx --json", status=1).json()["problem"]


def test_inspect_takes_an_example_where_the_structure_depends_on_it(command):
    model = onnx.load("dense.onnx")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, "model.onnx")
    assert "give example inputs" in command("inspect model.onnx").out
    assert "give example inputs" in command("inspect model.onnx --after import", status=1).err
    assert command("inspect model.onnx x.npy --json").json()["flops"] == 120


@pytest.mark.parametrize("backend", BACKENDS)
def test_inspect_prints_the_ir_after_every_pass(command, backend):
    listing = command(f"inspect dense.onnx --backend {backend} --after none", status=1).err
    for name in listing.strip().split(" takes ")[1].split(", "):
        printed = command(f"inspect dense.onnx --backend {backend} --after", name).out
        assert printed.startswith("graph(%0: float32[x_0, 4]):\n")
        assert "'product'" in printed
    assert "MatMul" in command("inspect dense.onnx --after import --json").json()["ir"]


# bench


@pytest.mark.parametrize("backend", BACKENDS)
def test_bench_reports_the_median_and_the_spread(command, backend):
    report = command(f"bench dense.onnx x.npy --runs 7 --seconds 0 --backend {backend} --json").json()
    assert report["runs"] == 7
    assert 0 < report["min_ms"] <= report["p10_ms"] <= report["median_ms"] <= report["p90_ms"] <= report["max_ms"]
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 4], "made_up": False}]


@pytest.mark.parametrize(("given", "shape"), [("", "1, 128"), ("--shape a=2,7", "2, 7"), ("a=x.npy", "3, 4")])
def test_bench_makes_up_inputs_and_says_so(command, given, shape):
    printed = command(f"bench difference.onnx {given} --seconds 0").out
    assert f"b: float32[{shape}], made up" in printed
    assert ("batch = 1, length = 128" in printed) == (not given)
    assert re.search(r"median +[\d.]+ ms over 5 runs", printed)


def test_bench_explains_made_up_inputs_that_do_not_fit(command):
    nodes = [make_node("MatMul", ["x", "weights"], ["y"])]
    write_model("model.onnx", nodes, {"x": X}, ["y"], {"weights": WEIGHTS}, open_axes={"x": "all"})
    assert "give --shape" in command("bench model.onnx", status=1).err
    write_identities(["y"], np.array(["a"], object))
    assert "cannot make up input 'x'" in command("bench model.onnx", status=1).err


# demo


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_demo_reads_its_ten_digits(command, backend):
    assert re.findall(r"reads (\d),", command(f"demo --backend {backend}").out) == list("0123456789")


def test_the_digit_classifier_is_small_and_takes_any_batch():
    model = DIGITS.read_bytes()
    assert len(model) < 60_000
    assert b".py" not in model
    assert_like_onnxruntime(model, {"images": np.random.default_rng(0).random((3, 1, 8, 8), np.float32)})


# progress


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_for_slow_work_on_a_terminal(monkeypatch, is_terminal, is_slow):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "80"})
    monkeypatch.setattr(terminal, "_MOMENT_SECONDS", 0 if is_slow else 60)
    with terminal.progress("Compiling [red]model"):
        deadline = time.monotonic() + (10 if is_terminal and is_slow else 0.05)
        while "Compiling" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    if is_terminal and is_slow:
        assert re.search(r"Compiling \[red\]model.*0:00:0\d", screen.getvalue())
    else:
        assert not screen.getvalue()
