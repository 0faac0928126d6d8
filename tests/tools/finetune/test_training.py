"""The compiled step, and training a model's own layers."""

import signal

import numpy as np
import pytest
from support.graphs import assert_close
from support.onnx_models import assert_same
from support.tuning import convolutional

import tensorkiln
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, UnknownType
from tensorkiln.model.layers import find_layers
from tensorkiln.model.reading import read_program
from tensorkiln.tools.finetune.training import Trainable, Trainer


def test_the_step_is_adamw():
    random, build = np.random.default_rng(0), NativeBuilder(graph := Graph())
    weights = [random.standard_normal(shape, np.float32) for shape in ((5, 4), (4, 3))]
    x, targets = random.standard_normal((6, 5), np.float32), np.eye(3, dtype=np.float32)[[0, 1, 2, 0, 1, 1]] / 6
    constants = list(map(Value.of, weights))
    logits = build("matmul", build("tanh", build("matmul", graph.add_input(UnknownType()), constants[0])), constants[1])
    network = Trainable.of(Program(graph, [Port("x", FLOAT32, (1, 5))], [], {}), logits, constants)
    (trainer := Trainer(network, 6, CpuBackend(None, 1), paces := [1.0, 0.5])).start(weights)
    weights, means, squares, rate = [each.astype(float) for each in weights], [0, 0], [0, 0], 0.05
    for step in range(1, 21):
        scores = (hidden := np.tanh(x @ weights[0])) @ weights[1]
        logarithms = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
        assert trainer.step([x], targets, rate) == pytest.approx(-(targets * logarithms).sum(), abs=1e-5)
        errors = np.exp(logarithms) / 6 - targets
        for at, slope in enumerate([x.T @ (errors @ weights[1].T * (1 - hidden**2)), hidden.T @ errors]):
            means[at], squares[at] = 0.9 * means[at] + 0.1 * slope, 0.999 * squares[at] + 0.001 * slope**2
            change = means[at] / (1 - 0.9**step) / (np.sqrt(squares[at] / (1 - 0.999**step)) + 1e-8)
            weights[at] = weights[at] * (1 - 0.01 * rate) - rate * paces[at] * change
    for got, want in zip(trainer.weights, weights, strict=True):
        assert_close(got, want.astype(np.float32), 400)


def weights_of(source):
    return {layer.name: layer.weights for layer in find_layers(read_program(source))}


@pytest.mark.parametrize(
    ("head", "layers", "backend", "trained"),
    [("dense", 1, "cpu", ["late"]), ("token", "all", "reference", ["early", "late", "queries"])],
)
def test_only_the_last_layers_change(tune, head, layers, backend, trained):
    report = tune(source := convolutional(head), layers=layers, epochs=2, learning_rate=1e-3, backend=backend)
    assert (report["layers"], report["accuracy"], report["stopped"]) == (trained, 1, None)
    before, after = weights_of(source), weights_of(tune.output)
    assert [name for name in before if name in after and not np.array_equal(before[name], after[name])] == trained
    assert all(abs(before[name] - after[name]).max() < 0.05 for name in trained)


def test_layers_that_do_not_gain_stay_as_they_were(tune):
    with pytest.warns(UserWarning, match="did not improve"):
        assert tune(layers=1, epochs=1, learning_rate=1e-30)["layers"] == []
    assert_same(weights_of(tune.output)["late"], weights_of(convolutional())["late"], 0)


def test_an_operator_without_a_rule_is_named_before_the_model_runs(tune):
    activities = set()
    with pytest.raises(tensorkiln.UnsupportedError, match=r"no rule for the gradient of .*sort"):
        tune(convolutional("sorting"), layers=1, progress=lambda activity, *_: activities.add(activity))
    assert activities == {"Reading the examples", "Compiling"}
    assert tune(convolutional("sorting"))["features"] == "flat"


def test_there_are_only_so_many_layers(tune):
    with pytest.raises(tensorkiln.InputError, match="has 2 layers"):
        tune(layers=3)


def test_a_loss_that_is_not_finite_leaves_the_best_weights(tune):
    with pytest.warns(UserWarning, match="stopped being finite"):
        report = tune(layers="all", learning_rate=1e30)
    assert (report["stopped"], report["layers"], report["accuracy"]) == ("diverged", [], 1)


def interrupting(at, share):
    def progress(activity, done, total):
        if activity == at and done >= share * total:
            signal.raise_signal(signal.SIGINT)

    return progress


@pytest.mark.parametrize(
    ("activity", "share", "layers"),
    [("Fitting the head", 0.3, []), ("Running the frozen layers", 0.5, []), ("Training the layers", 0.6, ["late"])],
)
def test_ctrl_c_leaves_the_best_weights(tune, activity, share, layers):
    with pytest.warns(UserWarning, match="interrupted"):
        report = tune(layers=1, epochs=2, learning_rate=1e-3, progress=interrupting(activity, share))
    assert (report["stopped"], report["layers"], report["accuracy"]) == ("interrupted", layers, 1)


@pytest.mark.parametrize("activity", ["Running the model", "Fitting the head"])
def test_ctrl_c_before_anything_is_learnt_writes_nothing(tune, activity):
    tune.output.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        tune(progress=interrupting(activity, 0))
    assert tune.output.read_bytes() == b"earlier"


def test_the_seed_decides_everything(tune):
    def written(seed):
        tune(layers=1, epochs=1, learning_rate=1e-3, seed=seed)
        return tune.output.read_bytes()

    assert written(1) == written(1) != written(2)
