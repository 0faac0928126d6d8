"""Times single layers of odd and ordinary sizes beside ONNX Runtime, and against this machine's limits.

The exit status is 1 if a layer answers wrong, or is slower than in ONNX Runtime.
"""

import argparse
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tensorkiln
from tensorkiln.backends.cpu.isa.target import choose_target
from tensorkiln.backends.cpu.peaks import measure_peaks

ROWS, CHANNELS, SIDES = (1, 2, 5, 27, 64, 197, 300), (17, 24, 34, 64, 96, 128, 257, 512, 1001), (14, 38, 57, 112)
MOST_MULTIPLY_ADDS = 4e8
ROUNDS, ROUND_SECONDS, PAUSE_SECONDS = 3, 0.015, 0.002
TOLERANCE = 1e-4


class Layer:
    """A few ONNX nodes with random weights. Images are channels-first at both ends, as in a model's file."""

    def __init__(self, name: str, **inputs: tuple[int, ...]) -> None:
        self.name, self.inputs, self.multiply_adds = name, inputs, 0
        self.nodes: list = []
        self.weights: dict[str, tuple[int, ...]] = {}

    def add(self, operator: str, *operands: str | tuple[int, ...], **attributes: object) -> str:
        """An operand is a tensor's name, or the shape of new weights."""
        result = f"t{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{result}_{place}" for place, x in enumerate(operands)]
        self.weights |= {name: x for name, x in zip(names, operands, strict=True) if not isinstance(x, str)}
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def conv(self, x: str, side: int, depth: int, columns: int, taps: int, stride: int = 1, groups: int = 1) -> str:
        self.multiply_adds += (-(-side // stride) * taps) ** 2 * depth // groups * columns
        window = {"strides": [stride] * 2, "pads": [taps // 2] * 4, "group": groups}
        return self.add("Conv", x, (columns, depth // groups, taps, taps), (columns,), **window)

    def model(self, generator: np.random.Generator) -> bytes:
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in self.inputs.items()]
        output = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        arrays = {name: generator.standard_normal(shape, np.float32) / 8 for name, shape in self.weights.items()}
        graph = helper.make_graph(
            self.nodes, "layer", inputs, [output], [*map(numpy_helper.from_array, arrays.values(), arrays)]
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def product(rows: int, depth: int, columns: int) -> Layer:
    layer = Layer(f"product {rows}x{depth} by {columns}", x=(rows, depth))
    layer.add("Add", layer.add("MatMul", "x", (depth, columns)), (columns,))
    layer.multiply_adds = rows * depth * columns
    return layer


def convolution(side: int, depth: int, columns: int, taps: int, stride: int) -> Layer:
    layer = Layer(f"convolution {taps}x{taps}/{stride} {depth} to {columns} at {side}", x=(1, depth, side, side))
    layer.add("Relu", layer.conv("x", side, depth, columns, taps, stride))
    return layer


def depthwise(side: int, channels: int, taps: int, stride: int) -> Layer:
    layer = Layer(f"depthwise {taps}x{taps}/{stride} {channels} at {side}", x=(1, channels, side, side))
    layer.add("Relu", layer.conv("x", side, channels, channels, taps, stride, channels))
    return layer


def bottleneck(side: int, channels: int, taps: int, stride: int) -> Layer:
    """Expand, depthwise and project, with SiLU."""
    wide, layer = (
        6 * channels,
        Layer(f"bottleneck {taps}x{taps}/{stride} {channels} at {side}", x=(1, channels, side, side)),
    )
    x = layer.conv("x", side, channels, wide, 1)
    x = layer.conv(layer.add("Mul", x, layer.add("Sigmoid", x)), side, wide, wide, taps, stride, wide)
    layer.conv(layer.add("Mul", x, layer.add("Sigmoid", x)), -(-side // stride), wide, channels, 1)
    return layer


def attention(queries: int, keys: int, depth: int, heads: int) -> Layer:
    shapes = {"q": (1, heads, queries, depth), "k": (1, heads, keys, depth), "v": (1, heads, keys, depth)}
    layer = Layer(f"attention {heads} heads {queries}x{keys} by {depth}", **shapes)
    scores = layer.add("MatMul", "q", layer.add("Transpose", "k", perm=[0, 1, 3, 2]))
    layer.add("MatMul", layer.add("Softmax", layer.add("Mul", scores, (1,))), "v")
    layer.multiply_adds = 2 * heads * queries * keys * depth
    return layer


def grid(seed: int) -> Iterator[Layer]:
    choose = random.Random(seed).choice
    kinds: list[tuple[int, Callable[..., Layer], list[tuple[int, ...]]]] = [
        (16, product, [ROWS, CHANNELS, CHANNELS]),
        (16, convolution, [SIDES, CHANNELS, CHANNELS, (1, 1, 3, 3, 5), (1, 2)]),
        (10, depthwise, [SIDES, CHANNELS[:7], (3, 5), (1, 2)]),
        (10, bottleneck, [SIDES, (16, 17, 24, 34), (3, 5), (1, 2)]),
        (8, attention, [ROWS, (*ROWS[3:], 1001), (24, 32, 64), (4, 12)]),
    ]
    for count, make, choices in kinds:
        layers: dict[str, Layer] = {}
        while len(layers) < count:
            if (layer := make(*map(choose, choices))).multiply_adds <= MOST_MULTIPLY_ADDS:
                layers[layer.name] = layer
        yield from layers.values()


@dataclass(frozen=True)
class Timing:
    ours: float
    theirs: float
    is_right: bool


def median_seconds(run: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)  # the other engine's threads stop spinning
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(layer: Layer, threads: int, target: str | None) -> Timing:
    generator = np.random.default_rng(0)
    content = layer.model(generator)
    feeds = {name: generator.standard_normal(shape, np.float32) for name, shape in layer.inputs.items()}
    model, settings = tensorkiln.load(content, threads=threads, target=target), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(median_seconds(lambda: model.run(feeds)))
        session = onnxruntime.InferenceSession(content, settings)  # its threads spin for as long as it lives
        theirs.append(median_seconds(lambda session=session: session.run(None, feeds)))
        [got], [want] = model.run(feeds).values(), session.run(None, feeds)
        del session
    return Timing(min(ours), min(theirs), bool(np.abs(got - want).max() <= TOLERANCE * np.abs(want).max()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the layers whose names hold this expression")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", help="tensorkiln's instruction set")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    peak = measure_peaks(choose_target(settings.target), settings.threads).multiply_adds["f32"]
    print("| Layer | tensorkiln, us | Share of the limit | ONNX Runtime, us | Lead |\n|---|--:|--:|--:|--:|")
    leads, wrong = [], 0
    for layer in grid(settings.seed):
        if re.search(settings.pattern, layer.name):
            timing = measure(layer, settings.threads, settings.target)
            leads.append(timing.theirs / timing.ours)
            wrong += not timing.is_right
            cells = (
                f"{1e6 * timing.ours:.1f} | {layer.multiply_adds / peak / timing.ours:.0%} | {1e6 * timing.theirs:.1f}"
            )
            print(f"| {layer.name} | {cells} | {leads[-1]:.2f}{'' if timing.is_right else ', WRONG'} |", flush=True)
    mean, slower = statistics.geometric_mean(leads), sum(lead < 1 for lead in leads)
    print(f"\nLead: geometric mean {mean:.2f}, least {min(leads):.2f}; {slower} of {len(leads)} slower.")
    return int(bool(wrong or slower))


if __name__ == "__main__":
    sys.exit(main())
