"""Runs that end early: at a timeout, on Ctrl-C, or for want of memory."""

import gc
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.long_runs import DRAWING, FALLING_BACK, FOREVER, X, answer, feeds, looping, parse
from support.onnx_models import BACKENDS
from support.processes import run_script

import tensorkiln
from tensorkiln.compat import onnxruntime
from tensorkiln.errors import CancelledError

each_backend = pytest.mark.parametrize("backend", BACKENDS)
ENDLESS = {
    "shared work": looping(),
    "no work": looping("w = Identity (v)"),
    "an inner loop": looping('w = Loop (count, "", v) <body = b (int64 j, bool d, p) => (d, q) { q = Neg (p) }>'),
    "a fallback": FALLING_BACK,
}
each_endless_model = pytest.mark.parametrize("content", ENDLESS.values(), ids=ENDLESS)
STACKING = parse("""g (int64 count, float[200, 200] x) => (y) {
    rows = Loop (count, "") <body = b (int64 i, bool c) => (c, row) { row = Neg (x) }>
    y = ReduceMax (rows)
}""")


@pytest.fixture
def interruptible():
    """A background job starts with SIGINT ignored, and Python then leaves it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@each_backend
@each_endless_model
@pytest.mark.usefixtures("interruptible")
def test_a_timeout_and_ctrl_c_end_a_loop_and_leave_the_model_usable(backend, content):
    model = tensorkiln.load(content, backend=backend)
    expected, start = answer(model), time.monotonic()
    with pytest.raises(tensorkiln.Error, match="timeout") as raised:
        model.run(feeds(FOREVER), timeout=0.03)
    assert isinstance(raised.value, TimeoutError)
    assert time.monotonic() >= start + 0.03
    assert answer(model) == expected
    gc.collect()  # Python drops an interrupt that arrives in a finalizer
    first, second = (threading.Timer(seconds, signal.raise_signal, [signal.SIGINT]) for seconds in (0.03, 60))
    with pytest.raises(KeyboardInterrupt):
        second.start()
        first.start()
        model.run(feeds(FOREVER))
    assert second.is_alive()
    second.cancel()
    assert answer(model) == expected


def test_a_timeout_ends_a_long_chain_without_a_loop():
    steps = " ".join(f"v{place + 1} = MatMul (v{place}, v0)" for place in range(40))
    model = tensorkiln.load(parse(f"g (float[n, n] v0) => (v40) {{ {steps} }}"), threads=2)
    with pytest.raises(TimeoutError):
        model.run({"v0": np.zeros((1000, 1000), np.float32)}, timeout=0.02)


def test_a_timeout_ends_a_loop_that_compiling_has_to_run():
    """The axis is known only after the loop."""
    after = "m = ReduceMax <keepdims = 0> (y) axis = Cast <to = 7> (m) z = CumSum (x, axis)"
    model = tensorkiln.load(looping("w = Sub (v, v)", "z", after))
    with pytest.raises(TimeoutError):
        model.run(feeds(FOREVER), timeout=0.05)
    np.testing.assert_allclose(model.run(feeds(1))["z"], X.cumsum(0), atol=1e-5)


@each_backend
def test_a_run_that_is_ended_leaves_the_state_as_it_was(backend):
    model = tensorkiln.load(DRAWING, backend=backend)
    other = model.new_state()
    for _ in range(2):
        expected = model.run(feeds(1), other)["drawn"]
        with pytest.raises(TimeoutError):
            model.run(feeds(FOREVER), timeout=0.01)
        np.testing.assert_array_equal(model.run(feeds(1), timeout=600)["drawn"], expected)


def test_a_timeout_holds_while_another_run_has_the_state():
    model = tensorkiln.load(DRAWING)
    with model._state._lock, pytest.raises(TimeoutError):
        model.run(feeds(1), timeout=0.01)


@each_backend
def test_a_timeout_belongs_to_its_own_run_in_any_thread(backend):
    model = tensorkiln.load(looping(), backend=backend)
    expected = answer(model)
    with ThreadPoolExecutor(3) as executor:
        endless = [executor.submit(model.run, feeds(FOREVER), timeout=seconds) for seconds in (0, 0.02, 0.25)]
        while not all(future.done() for future in endless):
            assert answer(model) == expected
    assert all(isinstance(future.exception(), TimeoutError) for future in endless)


def test_what_a_timeout_may_be():
    model = tensorkiln.load(looping())
    for timeout in (float("inf"), 10**400, np.float32(600), np.int64(600)):
        assert model.run(feeds(1), timeout=timeout).keys() == {"y"}
    for timeout in (-1, float("nan"), "1", [1]):
        with pytest.raises(tensorkiln.InputError, match="timeout="):
            model.run(feeds(1), timeout=timeout)


@pytest.mark.parametrize(
    ("graph", "needed"),
    [
        ("g (float[n, 1] x) => (y) { t = Transpose (x) y = MatMul (x, t) }", "an output"),
        ("g (float[n, 1] x) => (y) { t = Transpose (x) s = MatMul (x, t) y = MatMul (s, x) }", "an intermediate"),
        ("g (float[1000, 1] x) => (y) { t = Transpose (x) s = MatMul (x, t) y = MatMul (s, x) }", "a fixed one"),
    ],
)
def test_the_limit_on_a_runs_memory_from_both_sides(monkeypatch, graph, needed):
    model, x = tensorkiln.load(parse(graph)), np.ones((1000, 1), np.float32)
    monkeypatch.setenv("TENSORKILN_RUN_BYTES", "3900000")
    with pytest.raises(tensorkiln.Error, match=r"needs \d+ bytes.* 3900000 bytes: raise TENSORKILN_RUN_BYTES"):
        model.run({"x": x})
    monkeypatch.setenv("TENSORKILN_RUN_BYTES", "4400000")
    assert (model.run({"x": x})["y"] == (1 if needed == "an output" else 1000)).all()


def test_a_loop_that_stacks_without_end_meets_the_limit(monkeypatch):
    monkeypatch.setenv("TENSORKILN_RUN_BYTES", str(20 << 20))
    model = tensorkiln.load(STACKING)
    with pytest.raises(tensorkiln.Error, match="TENSORKILN_RUN_BYTES"):
        model.run(feeds(FOREVER))
    assert model.run(feeds(50))["y"] == -X.min()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")
def test_a_failed_allocation_is_an_error():
    script = """
        import numpy as np, tensorkiln
        from support.caps import capped_memory
        from support.long_runs import parse

        bodies = ["y = Add (x, t)", "s = Add (x, t) y = MatMul (s, x)", "s = Add (x, t) y = NonZero (s)"]
        graphs = [f"g (float[{n}, 1] x) => (y) {{ t = Transpose (x) {b} }}" for b in bodies for n in ("n", 12000)]
        models = [tensorkiln.load(parse(g), backend=name, threads=1) for g in graphs for name in ("cpu", "reference")]
        with capped_memory(200 << 20):
            for model in models:
                try:
                    model.run({"x": np.ones((12000, 1), np.float32)})
                except tensorkiln.Error as error:
                    print(str(error)[:13])
            print(models[4].run({"x": np.ones((2, 1), np.float32)})["y"].tolist())
    """
    assert run_script(script).splitlines() == ["out of memory"] * 12 + ["[[4.0], [4.0]]"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", ["n", "4000"])
def test_one_long_operator_is_run_in_pieces_between_which_it_can_end(threads, size):
    model = tensorkiln.load(parse(f"g (float[{size}, {size}] x) => (y) {{ y = MatMul (x, x) }}"), threads=threads)
    x, answers = np.eye(4000, k=1, dtype=np.float32), iter([False])
    with pytest.raises(CancelledError):
        model.run({"x": x}, cancelled=lambda: next(answers, True))
    assert np.array_equal(model.run({"x": x})["y"], np.eye(4000, k=2))


def test_the_terminate_flag_ends_a_run_that_has_begun():
    session, options = onnxruntime.InferenceSession(looping()), onnxruntime.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, None, feeds(FOREVER), options)
        time.sleep(0.2)
        options.terminate = True
        with pytest.raises(RuntimeError, match="terminate"):
            run.result()
    options.terminate = False
    assert session.run(None, feeds(3), options)[0].tobytes() == answer(tensorkiln.load(looping()))
