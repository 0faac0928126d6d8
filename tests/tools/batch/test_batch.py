import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx.helper import make_node
from PIL import Image
from support import tflite_models as tflite
from support.jobs import batching, read, write_table
from support.onnx_models import make_model
from support.paths import ROOT

import tensorkiln
from tensorkiln.tools.batch import results

X = np.arange(800, dtype=np.float32).reshape(200, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def write_model(nodes, feeds, outputs=("y",), *more, **options):
    Path("model.onnx").write_bytes(make_model(nodes, feeds, outputs, *more, **options))


def write_scaling(factor=2, example=X[:1]):
    nodes = [make_node("Mul", ["x", "factor"], ["y"])]
    write_model(nodes, {"x": example}, ["y"], {"factor": np.float32(factor)}, open_axes={"x": [0]})


def write_arrays(arrays, first=0):
    for number, array in enumerate(arrays, first):
        np.save(f"in/{number:03}.npy", array)


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_scaling()


@pytest.fixture
def batch(capsys):
    return batching(capsys)


def test_a_folder_of_arrays_gives_a_row_for_each(batch):
    Path("in/deep/er").mkdir(parents=True)
    np.save("in/a=b.npy", X[0])
    np.savez("in/deep/b.npz", x=X[1:2])
    np.savez("in/deep/er/c.npz", X[2])
    Path("in/deep/loop").symlink_to("..")
    for name in ("._a.npy", "notes.txt"):
        Path("in", name).write_text("not an array")
    summary = batch()
    assert read() == {
        "path": ["a=b.npy", "deep/b.npz", "deep/er/c.npz"],
        "y": (2 * X[:3]).tolist(),
        "error": [None] * 3,
    }
    assert np.array_equal(np.stack(pd.read_parquet("out")["y"]), 2 * X[:3])
    assert (summary["items"], summary["succeeded"], summary["failed"], summary["resumed"]) == (3, 3, 0, 0)
    assert "notes.txt" in summary["log"] and "3/3" in summary["log"]


def test_bad_items_are_recorded_even_where_a_whole_file_of_results_is_bad(batch):
    write_arrays([*np.zeros((70, 5), np.float32), X[0].astype(np.int8), X[1]])
    Path("in/cut.npy").write_bytes(Path("in/000.npy").read_bytes()[:-3])
    Path("in/link.npy").symlink_to("nowhere")
    os.mkfifo("in/pipe.npy")
    Image.fromarray(PIXELS).save("in/picture.png")
    Path(os.fsdecode(b"in/\xff.npy")).touch()
    summary = batch()
    rows = pd.read_parquet("out").set_index("path")
    assert rows["y"].dropna().map(list).to_dict() == {"071.npy": list(2 * X[1])}
    assert (summary["failed"], summary["first_failure"]["path"]) == (76, "000.npy")
    reasons = {"000": "shape", "070": "int8", "cut": "cannot read cut.npy", "link": "link", "pipe": "regular"}
    assert all(reason in rows["error"][f"{name}.npy"] for name, reason in reasons.items())
    assert "channels" in rows["error"]["picture.png"]


@pytest.mark.filterwarnings("always")
def test_a_subfolder_that_cannot_be_read_is_left_out(batch, monkeypatch):
    """Its mode would not stop a test that runs as root."""

    def guarded(function):
        def call(path, *arguments, **options):
            if "locked/" in f"{path}/" and (function is scan or Path(path).name != "locked"):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *arguments, **options)

        return call

    Path("in/locked").mkdir()
    write_arrays(X[:2])
    scan = os.scandir
    with monkeypatch.context() as patch:
        for function in (os.scandir, os.stat):
            patch.setattr(os, function.__name__, guarded(function))
        summary, refusal = batch(), batch(inputs="in/locked", output="other", status=1)
    assert summary["succeeded"] == 2
    assert "locked is left out, as it cannot be read: Permission denied" in summary["log"]
    assert "cannot read" in refusal


def test_a_job_stops_after_too_many_failures_and_resumes(batch):
    write_table(x=[None if number % 10 == 5 else row for number, row in enumerate(X.tolist())])
    for _ in range(2):
        assert "--max-failures" in batch("--max-failures", "1", status=1)
        assert read()["row"] == list(range(16))
    summary = batch("--max-failures", "20")
    assert (summary["resumed"], summary["failed"], read()["row"]) == (16, 20, list(range(200)))


def test_a_job_that_only_fails_stops_at_once(batch, monkeypatch):
    write_table(x=X[:, :3].tolist())
    calls, run = [], tensorkiln.Model.run
    monkeypatch.setattr(tensorkiln.Model, "run", lambda *arguments: calls.append(1) or run(*arguments))
    batch("--max-failures", "0", "--threads", "1", status=1)
    assert len(read()["row"]) == 1
    assert len(calls) < 10


def test_a_job_in_which_everything_fails_is_an_error_and_binds_nothing(batch):
    write_arrays(np.ones((2, 5), np.float32))
    assert "every item failed" in batch(status=1)
    assert read()["y"] == [None, None]
    write_scaling(3, np.ones((1, 5), np.float32))
    batch()
    assert read()["y"] == [[3] * 5] * 2


@pytest.mark.parametrize(
    "column",
    [
        pa.array(X[:6].reshape(3, 2, 4).tolist()),
        pa.array(X[:6].reshape(3, 8).astype(int).tolist(), pa.large_list(pa.int32())),
        pa.FixedSizeListArray.from_arrays(X[:6].ravel(), 8),
        pa.FixedShapeTensorArray.from_numpy_ndarray(X[:6].reshape(3, 2, 4)),
        pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.float32(), (4, 2), permutation=(1, 0)),
            pa.FixedSizeListArray.from_arrays(X[:6].reshape(3, 2, 4).mT.ravel(), 8),
        ),
        pa.array([{"data": row, "shape": [2, 4]} for row in X[:6].reshape(3, 8)]),
    ],
    ids=["nested", "flat", "fixed", "tensor", "permuted", "shaped"],
)
def test_kinds_of_column(batch, column):
    write_scaling(example=X[None, :2])
    write_table(id=["a", "b", "c"], features=column, row_group_size=2)
    batch(inputs="in/a.parquet")
    identity = {"path": ["a.parquet"] * 3, "row": [0, 1, 2], "id": ["a", "b", "c"]}
    assert read() == identity | {"y": (2 * X[:6]).reshape(3, 2, 4).tolist(), "error": [None] * 3}


def test_bad_rows_row_groups_and_tables(batch):
    write_scaling(example=X[None, :2, :2])
    good = [[1.0, 2], [3, 4]]
    write_table("a", x=[good, None, [[1, 2, 3], [4]], [[1, None], [3, 4]], [None, [1, 2]], good], id=range(6))
    write_table("b", other=[good])
    Path("in/c.parquet").write_text("not Parquet")
    write_table("d", x=[good] * 4, row_group_size=2)
    with open("in/d.parquet", "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 20)
    Path("in/_SUCCESS").touch()
    batch()
    rows = read()
    reasons = [None, "null", "lengths", "null", "null", None, "column 'x'", "c.parquet", "read", "read", None, None]
    assert all(got == want or want in got for got, want in zip(rows["error"], reasons, strict=True))
    assert rows["y"] == [None if reason else [[2, 4], [6, 8]] for reason in reasons]
    assert (rows["row"], rows["id"]) == ([*range(6), 0, None, *range(4)], [*range(6), *[None] * 6])
    assert batch()["resumed"] == 12


def test_columns_are_chosen_and_names_do_not_collide(batch):
    write_model([make_node("Sub", ["a", "b"], ["error"])], {"a": X[:1], "b": X[:1, :1]}, ["error"])
    write_table(a=X[:2].tolist(), offset=[1, 2], path=["p", "q"], extra=[0, 0])
    assert "--column b=COLUMN" in batch(status=1)
    assert "no column 'nothing'" in batch("--column", "b=nothing", status=1)
    batch("--column", "b=offset", "--keep", "path")
    rows = read()
    assert list(rows) == ["path", "row", "input_path", "output_error", "error"]
    assert (rows["input_path"], rows["output_error"]) == (["p", "q"], [[-1, 0, 1, 2], [2, 3, 4, 5]])
    assert "--column was" in batch("--column", "b=extra", "--keep", "path", status=1)


def test_an_empty_table_gives_an_empty_table(batch):
    write_table(x=pa.array([], pa.list_(pa.float32())))
    batch()
    assert read() == {"path": [], "row": [], "y": [], "error": []}


@pytest.mark.parametrize("form", ["files", "bytes", "struct"])
def test_pictures(batch, form):
    write_scaling(example=np.zeros((1, 3, 8, 8), np.float32))
    Image.fromarray(PIXELS).save(encoded := io.BytesIO(), "png")
    pictures = [encoded.getvalue(), b"not a picture"]
    if form == "files":
        Path("in/a.PNG").write_bytes(pictures[0])
        Path("in/b.jpg").write_bytes(pictures[1])
    else:
        write_table(image=pictures if form == "bytes" else [{"bytes": item, "path": "p"} for item in pictures])
    batch("--mean", "1", "--scale", "0.5")
    rows = read()
    assert rows["y"] == [(PIXELS.transpose(2, 0, 1) - 1.0).tolist(), None]
    assert "not a picture" in rows["error"][1]
    assert "--mean was [1.0] and is now [2.0]" in batch("--mean", "2", "--scale", "0.5", status=1)


def write_pictures(*names):
    write_scaling(1, np.zeros((1, 8, 8, 3), np.float32))
    for name in names:
        Image.fromarray(PIXELS).save(f"in/{name}.png")


def test_a_column_of_pictures_needs_their_normalisation(batch):
    write_pictures()
    write_table(image=[{"bytes": b"a picture", "path": "p"}])
    assert "--normalise imagenet" in batch(status=1)
    assert not Path("out").exists()


def test_rows_of_two_normalisations_are_not_mixed(batch):
    write_pictures("a")
    Path("preprocessor_config.json").write_text('{"do_rescale": false}')
    batch()
    Path("preprocessor_config.json").write_text('{"do_rescale": true}')
    assert "the preparation of pictures for 'x' was" in batch(status=1)
    assert batch("--normalise", "raw")["resumed"] == 1


@pytest.mark.filterwarnings("always")
def test_a_job_of_the_first_release_goes_on_as_it_began(batch):
    write_pictures("a")
    batch("--normalise", "unit")
    job = json.loads((record := Path("out/_tensorkiln-job.json")).read_text())
    del job["settings"]["the preparation of pictures for 'x'"]
    record.write_text(json.dumps(job))
    Path("preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    assert "the normalisation was" in batch(status=1)
    Path("preprocessor_config.json").unlink()
    for name in "bc":
        write_pictures(name)
        assert "goes on so" in batch()["log"]
    np.testing.assert_allclose(read()["y"], [PIXELS / 255] * 3, rtol=1e-6)


def test_outputs_of_every_kind(batch):
    nodes = [
        make_node("NonZero", ["x"], ["places"]),
        make_node("ReduceMax", ["x"], ["largest"], keepdims=0),
        make_node("Cast", ["x"], ["narrow"], to=onnx.TensorProto.BFLOAT16),
        make_node("Cast", ["places"], ["text"], to=onnx.TensorProto.STRING),
        make_node("SequenceConstruct", ["x", "x"], ["sequence"]),
        make_node("ZipMap", ["x"], ["maps"], domain="ai.onnx.ml", classlabels_strings=["a", "b"]),
    ]
    write_model(nodes, {"x": X[:1, :2]}, [node.output[0] for node in nodes])
    write_arrays(np.array([[0, 0], [0, 0.1]], np.float32))
    Path("in/bad.npy").touch()
    batch()
    tenth, narrow = float(np.float32(0.1)), float(ml_dtypes.bfloat16(0.1))
    assert list(read().values())[1:-1] == [
        [[[], []], [[0], [1]], None],
        [0, tenth, None],
        [[0, 0], [0, narrow], None],
        [[[], []], [["0"], ["1"]], None],
        [[[[0, 0]]] * 2, [[[0, tenth]]] * 2, None],
        [[[("a", 0), ("b", 0)]], [[("a", 0), ("b", tenth)]], None],
    ]


def test_the_batch_axis_stays_for_items_that_are_batches(batch):
    write_arrays([X[:1], X[:3]])
    batch()
    assert read()["y"] == [(2 * X[:1]).tolist(), (2 * X[:3]).tolist()]
    write_arrays([*X[:10], X[:3]])
    assert "--keep-batch-axis" in batch("--restart")["first_failure"]["error"]
    batch("--restart", "--keep-batch-axis")
    assert read()["y"][9:] == [(2 * X[9:10]).tolist(), (2 * X[:3]).tolist()]


def test_state_does_not_pass_between_items(batch):
    x, old, total = (tflite.result(shape=(4,)) for _ in range(3))
    handle = tflite.result("RESOURCE")
    start = tflite.Operator("VAR_HANDLE", [], [handle], tflite.schema("VarHandleOptions", shared_name="total"))
    first = tflite.Subgraph([start, tflite.Operator("ASSIGN_VARIABLE", [handle, X[1]], [])], [], [])
    operators = [
        tflite.Operator("CALL_ONCE", [], [], tflite.schema("CallOnceOptions", init_subgraph_index=1)),
        start,
        tflite.Operator("READ_VARIABLE", [handle], [old]),
        tflite.Operator("ADD", [old, x], [total]),
        tflite.Operator("ASSIGN_VARIABLE", [handle, total], []),
    ]
    Path("sum.tflite").write_bytes(tflite.make_model(tflite.Subgraph(operators, [x], [total]), first)[0])
    model = tensorkiln.load("sum.tflite")
    once, twice = (model.run({model.inputs[0].name: X[1]})[model.outputs[0].name] for _ in range(2))
    assert np.array_equal(twice, once + X[1])
    write_arrays(X[:20])
    batch(model="sum.tflite")
    assert read()[model.outputs[0].name] == (X[:20] + X[1]).tolist()


KILLED_AT_A_WRITE = """
import os, signal, sys
from tensorkiln.cli import main
calls, sync = iter(range(int(sys.argv[1]))), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls, None) is None else sync(file)
main(["batch", "model.onnx", "in", "-o", "out", "--backend", "reference"])
"""


@pytest.mark.parametrize("form", ["files", "table"])
def test_a_killed_job_resumes(batch, form):
    write_arrays(X) if form == "files" else write_table(x=X.tolist(), row_group_size=90)
    for writes in (0, 2, 2) if form == "files" else (2,):
        assert subprocess.run([sys.executable, "-c", KILLED_AT_A_WRITE, str(writes)]).returncode == -signal.SIGKILL
    saved = len(read()["y"])
    summary = batch("--backend", "reference")
    assert 0 < summary["resumed"] == saved < 200
    assert read()["y"] == (2 * X).tolist()
    before = contents()
    assert batch("--backend", "reference")["processed"] == 0
    assert contents() == before


def test_a_damaged_lost_or_copied_file_of_results(batch):
    write_table(x=X.tolist())
    batch()
    part = sorted(Path("out").glob("*.parquet"))[1]
    shutil.copy(part, copy := Path("out/tensorkiln-00000099.parquet"))
    assert "twice" in batch(status=1)
    copy.unlink()
    part.write_bytes(part.read_bytes()[:-9])
    assert f"{part}" in batch(status=1)
    part.unlink()
    assert 0 < batch()["processed"] < 100
    assert sorted(read()["y"]) == (2 * X).tolist()


def test_new_and_repaired_inputs_are_run_and_the_rest_are_not(batch):
    write_arrays([X[0], X[1, :3], X[2, :3], X[3, :3]])
    batch()
    write_arrays([X[1]], first=1)
    write_arrays([X[4]], first=4)
    Path("in/002.npy").unlink()
    summary = batch()
    assert (summary["resumed"], summary["processed"], summary["failed"]) == (2, 2, 1)
    assert batch("--retry-failed")["processed"] == 1
    assert (read()["path"], read()["y"]) == (
        ["000.npy", "001.npy", "004.npy", "003.npy"],
        [*(2 * X[[0, 1, 4]]).tolist(), None],
    )


def write_external_weights(factor):
    write_scaling(factor)
    Path("weights").unlink(missing_ok=True)
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda: write_scaling(3), (), "model's digest"),
        (lambda: write_external_weights(3), (), "model's digest"),
        (lambda: None, ("--precision", "bf16"), '--precision was "f32" and is now "bf16"'),
        (lambda: write_arrays([X[5]]), (), "000.npy, which has changed"),
        (Path("in/001.npy").unlink, (), "001.npy, which is not among the inputs"),
    ],
)
def test_another_job_is_never_mixed_in(batch, change, options, reason):
    write_external_weights(2)
    write_arrays(X[:3])
    batch()
    Path("out/_notes").write_text("mine")
    before = contents()
    change()
    assert reason in batch(*options, status=1)
    assert contents() == before
    batch(*options, "--restart")
    batch(*options, output="fresh")
    assert pq.read_table("out") == pq.read_table("fresh")
    assert Path("out/_notes").read_text() == "mine"


def test_other_files_are_left_alone(batch):
    write_table(x=X[:2].tolist())
    Path("out").mkdir()
    Path("out/tensorkiln-00000000.parquet").write_text("mine")
    assert "holds other files" in batch("--restart", status=1)
    assert contents() == {"tensorkiln-00000000.parquet": b"mine"}
    assert "not a folder" in batch(output="model.onnx", status=1)
    assert batch(output="in/out")["items"] == batch(output="in/out")["items"] == 2
    assert "holds the inputs" in batch("--restart", inputs="in/out", output="in/out", status=1)
    assert len(pq.read_table("in/out")) == 2


def test_a_second_job_is_refused(batch):
    write_arrays(X[:2])
    with results.claim(Path("out")):
        assert "another job" in batch("--restart", status=1)
    assert batch()["succeeded"] == 2


def test_inputs_that_are_not_there(batch):
    assert "no such file" in batch(inputs="nowhere", status=1)
    assert "there is no picture" in batch(status=1)
    assert not Path("out").exists()


WITHOUT_PYARROW = "import sys; sys.modules['pyarrow'] = None; from tensorkiln.cli import main; main()"


def test_without_pyarrow_only_batch_is_refused():
    def command(*arguments):
        return subprocess.run([sys.executable, "-c", WITHOUT_PYARROW, *arguments], capture_output=True, text=True)

    assert [command(*arguments).returncode for arguments in (["--help"], ["batch", "--help"])] == [0, 0]
    refused = command("batch", "model.onnx", "inputs", "-o", "results")
    assert refused.returncode == 1 and "pip install 'tensorkiln[batch]'" in refused.stderr


@pytest.mark.parametrize(("chosen", "expected"), [({}, "0"), ({"RAY_USAGE_STATS_ENABLED": "chosen"}, "chosen")])
def test_without_ray_the_extra_is_named_and_statistics_are_off_before_the_import(batch, monkeypatch, chosen, expected):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", dict(chosen))
    assert "tensorkiln[ray]" in batch("--ray", status=1)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == expected


def test_a_ray_that_does_not_start_is_an_error_and_the_job_resumes(batch, monkeypatch):
    ray = mock.Mock(**{"init.side_effect": Exception("the node timed out"), "exceptions.RayError": ArithmeticError})
    monkeypatch.setattr("tensorkiln.tools.batch.cluster.import_ray", lambda: ray)
    write_arrays(X[:2])
    assert "cannot start Ray: the node timed out" in batch("--ray", status=1)
    assert batch()["succeeded"] == 2


@pytest.mark.slow
def test_ray_gives_the_same_rows_though_a_worker_is_killed(batch):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/batch.py"))
    if not shutil.which("unshare") or subprocess.run([*benchmark["ISOLATED"], "true"]).returncode:
        pytest.skip("Ray is run only in a network namespace of its own, and `unshare` and `ip` cannot make one here")
    write_scaling(example=np.zeros((1, 3, 8, 8), np.float32))
    Image.fromarray(PIXELS).resize((64, 64)).save("photo.png")
    benchmark["write_images"]([Path("photo.png")], Path("images"), 600)
    assert batch("--normalise", "unit", inputs="images")["failed"] == 6
    arguments = (Path(name).absolute() for name in ("model.onnx", "images", "on-ray"))
    benchmark["run"](*arguments, "--ray", "--workers", "1", "--normalise", "unit", kill="a worker")
    assert pq.read_table("on-ray") == pq.read_table("out")
