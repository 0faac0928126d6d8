"""The ONNX standard's node tests, through its own runner, on both backends."""

import functools
import types
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx.backend.test
import pytest
from support.onnx_models import BACKENDS

from tensorkiln.compat import onnx_backend

DRAWS = "expects the draws of NumPy's generator, which the standard does not prescribe"
NOISE = "expects rounding noise of 1.9e-7, with atol 1e-7, where the true value is 0"
OVERHANG = "counts the overhang of ceil_mode in the divisor; ONNX Runtime, like tensorkiln, leaves it out"
ROUNDING = "rounding to float16 after each node moves 2 of 192 elements by two steps; in float32 it passes"
SCALAR = "the runner cannot compare a sequence that holds a scalar"
WRAPPING = "expects a float out of range to wrap, as in ml_dtypes 0.5 but not 0.7; the standard leaves it undefined"


class Failure(NamedTuple):
    reason: str
    backends: list[str] = BACKENDS
    error: type[Exception] = AssertionError


KNOWN_FAILURES = {
    "test_attention_4d_causal_fp16_expanded": Failure(ROUNDING, ["reference"]),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": Failure(OVERHANG),
    "test_bernoulli": Failure(DRAWS),
    "test_bernoulli_double": Failure(DRAWS),
    "test_bernoulli_double_expanded": Failure(DRAWS),
    "test_bernoulli_expanded": Failure(DRAWS),
    "test_bernoulli_seed": Failure(DRAWS),
    "test_bernoulli_seed_expanded": Failure(DRAWS),
    "test_dft_inverse": Failure(NOISE),
    "test_dft_inverse_opset19": Failure(NOISE),
    "test_loop16_seq_none": Failure(SCALAR, error=TypeError),
    "test_training_dropout": Failure(DRAWS),
    "test_training_dropout_default": Failure(DRAWS),
    "test_training_dropout_default_mask": Failure(DRAWS),
    "test_training_dropout_mask": Failure(DRAWS),
}
if np.float32(8).astype(ml_dtypes.int4):  # the runner computes its expectations with the version that is installed
    KNOWN_FAILURES |= {
        name.format(f"{source}_to_{result}"): Failure(WRAPPING)
        for name in ("test_cast_{}", "test_castlike_{}", "test_castlike_{}_expanded")
        for source in ("FLOAT", "FLOAT16")
        for result in ("INT2", "INT4", "UINT2", "UINT4")
    }


@functools.cache
def runner_tests(backend):
    """By group. Some groups are whole models, which it downloads."""
    prepare = functools.partial(onnx_backend.prepare, backend=backend, threads=1)
    chosen = types.SimpleNamespace(prepare=prepare, supports_device=onnx_backend.supports_device)
    with warnings.catch_warnings(action="ignore"):  # the cases overflow on purpose as they are generated
        return onnx.backend.test.BackendTest(chosen).test_cases


def node_tests(backend):
    return runner_tests(backend)["OnnxBackendNodeModelTest"]


def case_names():
    return [name.removesuffix("_cpu") for name in vars(node_tests(BACKENDS[0])) if name.endswith("_cpu")]


@pytest.mark.parametrize("name", case_names())
@pytest.mark.parametrize("backend", BACKENDS)
def test_node(backend, name, request, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # or ten unseeded draws would match now and then
    if (known := KNOWN_FAILURES.get(name)) and backend in known.backends:
        request.applymarker(pytest.mark.xfail(reason=known.reason, raises=known.error, strict=True))
    getattr(node_tests(backend)(), f"{name}_cpu")()


@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient(backend, name):
    getattr(runner_tests(backend)["OnnxBackendSimpleModelTest"](), f"{name}_cpu")()


def test_known_failures_are_cases():
    assert KNOWN_FAILURES.keys() <= set(case_names())


pytestmark = pytest.mark.slow
