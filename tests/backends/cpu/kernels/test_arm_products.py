"""Arm's register tiles at odd sizes, as exported code: under qemu, unless this CPU can run it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support.blocks import random_blocks
from support.exports import Example, tools_for
from support.graphs import assert_close, random_array
from support.onnx_models import make_model

import tensorkiln
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.isa.target import TARGETS, can_run
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.narrow_types import BFLOAT16
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import UnknownType
from tensorkiln.model.reading import read_program
from tensorkiln.model.saving import program_bytes
from tensorkiln.ops.paged import PAGE
from tensorkiln.passes.specialise import specialise
from tensorkiln.tools.export import export_program

STRIDED, GROUPED = {"strides": [2, 2], "pads": [1, 0, 1, 2]}, {"group": 2, "dilations": [1, 2]}
ODD_LAYERS = [
    ((23, 70), (70, 45), {}),  # the first has open rows
    ((1, 3), (3, 3), {}),
    ((1, 37), (37, 29), {}),
    ((7, 12), (12, 1), {}),
    ((2, 5, 33), (2, 33, 9), {}),
    ((3, 16392), (16392, 13), {}),
    ((1, 3, 9, 12), (10, 3, 3, 3), STRIDED),
    ((1, 10, 5, 8), (14, 5, 3, 3), GROUPED),
    ((1, 17, 3, 5), (6, 17, 1, 1), {}),
    ((1, 6, 5, 11), (6, 1, 3, 3), {"group": 6, "pads": [1, 1, 1, 1]}),
]
LAYERS_OF_WHOLE_WORDS = [
    ((23, 68), (68, 45), {}),
    ((1, 16), (16, 1), {}),
    ((3, 6148), (6148, 13), {}),
    ((1, 20, 9, 12), (10, 20, 3, 3), STRIDED),
    ((1, 32, 5, 8), (14, 16, 3, 3), GROUPED),
]


def layers(shapes, make_input, make_weights, suffix=""):
    """(model, feeds), with an input and an output for each layer."""
    feeds = {f"x{place}": make_input(x) for place, (x, _, _) in enumerate(shapes)}
    weights = {f"w{place}": make_weights(each) for place, (_, each, _) in enumerate(shapes)}
    nodes = [
        helper.make_node(("Conv" if len(shape) == 4 else "MatMul") + suffix, [x, w], [f"{x}_out"], **attributes)
        for x, w, (shape, _, attributes) in zip(feeds, weights, shapes, strict=True)
    ]
    return make_model(nodes, feeds, [node.output[0] for node in nodes], weights, open_axes={"x0": [0]}), feeds


def check(folder, backend, model, feeds, depths, expected_input=lambda x: x):
    export_program(read_program(model), backend, "model", folder)
    example, reference = Example(folder, "model", backend.target.name), tensorkiln.load(model, backend="reference")
    for rows in (23, 10, 1):
        given = feeds | {"x0": feeds["x0"][:rows]}
        wanted = reference.run({name: expected_input(x) for name, x in given.items()})
        for got, (name, want), depth in zip(example.run(given.values()), wanted.items(), depths, strict=True):
            assert_close(got, want, depth, name)


def depths_of(shapes):
    return [np.prod(weights[1:]) if len(weights) == 4 else weights[-2] for _, weights, _ in shapes]


def random(dtype):
    generator = np.random.default_rng(0)
    if dtype == np.float32:
        return lambda shape: random_array(generator, shape)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return lambda shape: generator.integers(low - 100, high + 100, shape).clip(low, high).astype(dtype)


@pytest.mark.parametrize(
    ("target", "dtype"), [("neon", np.uint8), ("neon-dot", np.int8), ("neon-i8mm", np.uint8), ("neon", np.float32)]
)
def test_odd_sizes(tmp_path, target, dtype):
    tools_for(target)
    weights, suffix = (np.float32, "") if dtype == np.float32 else (np.int8, "Integer")
    model, feeds = layers(ODD_LAYERS, random(dtype), random(weights), suffix)
    check(tmp_path, CpuBackend(TARGETS[target], 2), model, feeds, depths_of(ODD_LAYERS))


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def bfloat16_backend():
    target = TARGETS["neon-i8mm"]
    return CpuBackend(replace(target, features=target.features | {"bf16"}), 2, "bf16")


def test_bfloat16_rounds_only_the_operands(tmp_path):
    tools_for("neon-i8mm")
    backend, floats = bfloat16_backend(), random(np.float32)
    if can_run(TARGETS["neon-i8mm"]) and not can_run(backend.target):
        pytest.skip("this CPU has no bfloat16 dot instruction")
    model, feeds = layers(LAYERS_OF_WHOLE_WORDS, floats, lambda shape: rounded(floats(shape)))
    check(tmp_path, backend, model, feeds, depths_of(LAYERS_OF_WHOLE_WORDS), rounded)


def test_a_depth_that_ends_inside_a_word_stays_in_float32():
    """The rest of the word would be the next row's, which may hold a NaN."""
    model, _ = layers([((5, 18), (18, 7), {})], random(np.float32), random(np.float32))
    compiled = bfloat16_backend().build(specialise(read_program(model)).graph)
    assert all(type.dtype != BFLOAT16 for launch in compiled.launches for type in launch.types)


@pytest.mark.parametrize("target", ["neon", "neon-dot"])
def test_block_formats_and_paged_attention(tmp_path, target):
    tools_for(target)
    generator, formats = np.random.default_rng(0), ("q4_k", "q5_1", "q6_k", "q8_0", "iq4_nl", "kiln4")
    feeds = {"x0": random_array(generator, (23, 512)), "heads": random_array(generator, (1, 23, 32))}
    ports = [Port(name, x.dtype, ("rows", 512) if name == "x0" else x.shape) for name, x in feeds.items()]
    build = NativeBuilder(Graph())
    x, heads = (build.graph.add_input(UnknownType(), name) for name in feeds)
    results = [build("ggml_linear", x, random_blocks(generator, each, 11), format=each) for each in formats]
    paging = np.zeros((1, 2, 2, PAGE * 16), np.float16), np.zeros((1, 1), int), np.zeros(23, int), np.arange(23)
    results.append(build.add("paged_attention", heads, heads, heads, *paging, count=2, key_heads=2)[0])
    build.graph.set_outputs(results)
    program = Program(build.graph, ports, [Port(name, None, None) for name in (*formats, "mixed")], {})
    check(tmp_path, CpuBackend(TARGETS[target], 2), program_bytes(program), feeds, [512] * len(results))
