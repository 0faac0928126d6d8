import errno
import functools
import gc
import json
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import assert_same, make_model, single_node

import tensorkiln
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.isa.target import runnable_targets
from tensorkiln.cli import main
from tensorkiln.formats import mapped
from tensorkiln.model import stores
from tensorkiln.storage.cache import Cache
from tensorkiln.storage.container import Writer

X = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHTS = np.linspace(-1, 1, 4 * 300, dtype=np.float32).reshape(4, 300)
FEEDS = {"input0": X}
load = functools.partial(tensorkiln.load, cache=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSORKILN_CACHE_BYTES")
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def builds(monkeypatch):
    graphs, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda self, graph, *rest: graphs.append(1) or build(self, graph, *rest))
    return graphs


def product(weights=WEIGHTS):
    return single_node("MatMul", X, weights, open_axes=(0,))[0]


def check(source, weights=WEIGHTS, **options):
    model = load(source, **options)
    assert_same(model.run(FEEDS)["output0"], X @ weights)
    return model


def test_a_second_load_compiles_nothing(builds):
    first, second = check(product()), check(product())
    assert len(builds) == 1
    assert (second.inputs, second.outputs) == (first.inputs, first.outputs)
    assert_same(second.run({"input0": X[:2]})["output0"], X[:2] @ WEIGHTS)


def test_each_option_and_version_has_its_own_entry(builds, monkeypatch):
    choices = [{}, {"shapes": {"input0": (3, 4)}}]
    choices += [{"outputs": ["output0", "input0"]}]
    choices += [{"target": name} for name in runnable_targets()[1:]]
    for options in choices * 2:
        check(product(), **options)
    check(product(), threads=1)
    check(product(), threads=3)
    assert len(builds) == len(choices)
    monkeypatch.setattr(stores, "compiler_fingerprint", lambda: "another release")
    check(product(), threads=1)
    assert len(builds) == len(choices) + 1


def test_a_file_that_changes_but_keeps_its_size_and_time(tmp_path):
    path = tmp_path / "model.onnx"
    for weights in (WEIGHTS, -WEIGHTS):
        path.write_bytes(product(weights))
        os.utime(path, (1, 1))
        check(path, weights)


def test_external_weights_that_change(tmp_path, builds):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(onnx.load_from_string(product()), path, save_as_external_data=True, location=data.name)
    check(path)
    check(path)
    data.write_bytes((-WEIGHTS).tobytes())
    check(path, -WEIGHTS)
    assert len(builds) == 2
    data.unlink()
    with pytest.raises(tensorkiln.ModelError, match="weights"):
        load(path)


def test_variants_that_depend_on_the_inputs_are_kept(builds):
    model, _ = single_node("ReduceSum", X, np.array([0]), fed=2)
    for loaded in (load(model), load(model), load(model)):
        for axis in (1, 0, 1):
            assert_same(loaded.run(FEEDS | {"input1": np.array([axis])})["output0"], X.sum(axis, keepdims=True))
    assert len(builds) == 2


def test_errors_and_sizes_that_depend_on_data_survive(builds):
    nodes = [
        helper.make_node("NonZero", ["x"], ["where"]),
        helper.make_node("Gather", ["x", "at"], ["row"], name="pick"),
    ]
    feeds = {"x": X, "at": np.array(1)}
    source = make_model(nodes, feeds, ["where", "row"])
    model = [load(source) for _ in range(2)][-1]
    assert len(builds) == 1
    assert_same(model.run(feeds)["where"], np.array(X.nonzero()))
    with pytest.raises(tensorkiln.InputError, match=r"'pick'.* 7 "):
        model.run(feeds | {"at": np.array(7)})


def test_unseeded_random_numbers_differ_between_loads(builds):
    model, feeds = single_node("RandomUniformLike", X)
    first, second = (load(model).run(feeds)["output0"] for _ in range(2))
    assert not np.array_equal(first, second)
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:]],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, builds, damage):
    check(product())
    [entry] = folder.iterdir()
    damaged = damage(entry.read_bytes())
    entry.unlink()
    entry.write_bytes(damaged)
    check(product())
    check(product())
    assert len(builds) == 2


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def fail(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Writer, "_append", fail)
    check(product())
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("a file")
    check(product())
    assert folder.parent.read_text() == "a file"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_folder_that_others_can_write_to_is_not_trusted(folder, builds):
    check(product())
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    check(product())
    assert len(builds) == 2


def test_the_least_recently_used_entry_goes_first(folder, builds, monkeypatch):
    check(product())
    [entry] = folder.iterdir()
    monkeypatch.setenv("TENSORKILN_CACHE_BYTES", str(entry.stat().st_size * 5 // 2))
    check(product(2 * WEIGHTS), 2 * WEIGHTS)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    check(product())
    check(product(3 * WEIGHTS), 3 * WEIGHTS)
    assert len(list(folder.iterdir())) == 2
    assert entry.exists()
    assert len(builds) == 3


def test_the_command_shows_and_clears_only_its_own_files(folder, capsys):
    model = check(product())
    if sys.platform == "win32":  # it keeps an entry that is in use
        model = check(product(), cache=False)
        gc.collect()
    (folder / "notes.txt").write_text("mine")
    for arguments, entries in (([], 1), (["--clear"], 0)):
        with pytest.raises(SystemExit) as exit:
            main(["cache", "--json", *arguments])
        assert (exit.value.code, json.loads(capsys.readouterr().out)["entries"]) == (0, entries)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert_same(model.run(FEEDS)["output0"], X @ WEIGHTS)


PROCESS = """
import json, pathlib, sys
import numpy, tensorkiln
model = tensorkiln.load(sys.argv[1])
total = model.run({"input0": numpy.ones((1, 4), "float32")})["output0"].max()
maps = pathlib.Path("/proc/self/maps")
on_linux = sys.platform == "linux"
files = {line.split()[4] for line in maps.read_text().splitlines() if ".code" in line} if on_linux else {""}
slow = {"onnx", "ml_dtypes", "msgspec", "re2", "tensorkiln.passes"}
print(json.dumps([float(total), sorted(files), sorted(slow & set(sys.modules))]))
"""


def test_processes_that_start_together_share_one_entry_and_a_later_one_imports_no_compiler(tmp_path, folder):
    (path := tmp_path / "model.onnx").write_bytes(product())

    def reports(count):
        started = [
            subprocess.Popen([sys.executable, "-c", PROCESS, path], stdout=subprocess.PIPE) for _ in range(count)
        ]
        return [json.loads(process.communicate()[0]) for process in started]

    together, [later] = reports(3), reports(1)
    assert later[0] == pytest.approx(WEIGHTS.sum(0).max())
    assert all(report[:2] == later[:2] for report in together)
    assert (len(later[1]), later[2], len(list(folder.iterdir()))) == (1, [], 1)


@pytest.mark.skipif(os.name == "nt", reason="Windows tells no time of change")
def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    hashed, digest_of, path, cache = [], mapped.digest_of, tmp_path / "weights", Cache(tmp_path / "cache", 1 << 20)
    monkeypatch.setattr(mapped, "digest_of", lambda data: hashed.append(1) or digest_of(data))
    monkeypatch.setattr(mapped, "_FEWEST_REMEMBERED_BYTES", 1)
    monkeypatch.setattr(mapped, "_COARSEST_CLOCK_NS", 2 * 10**7)
    digests = []
    for content in (bytes(1 << 20), bytes(5000) + b"x" + bytes((1 << 20) - 5001)):
        path.write_bytes(content)
        os.utime(path, (1, 1))
        time.sleep(0.05)
        digests += [mapped.MappedFile(path, "weights").digest(cache) for _ in range(2)]
    assert (len(hashed), len(set(digests)), digests[0], digests[2]) == (2, 2, digests[1], digests[3])
