"""How the time and the memory of a cold `load` grow with the number of nodes.

Each load is in a fresh process that has loaded a tiny model first, so imports are left out. Time is CPU time, and
memory is the growth of the peak resident set. Exits with 1 if ten times the nodes cost over twelve times as much.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_WIDTH, _LARGEST_RATIO = 8, 12


class Network:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def __call__(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.random.uniform(-0.3, 0.3, shape).astype(np.float32))


def chain(add, count):
    """Pointwise operators, which all could fuse."""
    x = "x"
    for _ in range(count // 3):
        x = add("Relu", add("Add", add("Mul", x, add.weight(_WIDTH)), add.weight(_WIDTH)))
    return x


def shared(add, count):
    """One constant is used by every other node."""
    x, step = "x", add.weight(_WIDTH)
    for _ in range(count // 2):
        x = add("Tanh", add("Add", x, step))
    return x


def fan(add, count):
    """Every product reads the input, and all are alive until one concatenation."""
    return add("Concat", *(add("MatMul", "x", add.weight(_WIDTH, _WIDTH)) for _ in range(count - 1)), axis=1)


def late_sum(add, count):
    """Every product is alive until the sums at the end."""
    total, *rest = [add("MatMul", "x", add.weight(_WIDTH, _WIDTH)) for _ in range(count // 2)]
    for part in rest:
        total = add("Add", total, part)
    return total


def residual(add, count):
    x = "x"
    for _ in range(count // 6):
        hidden = add("Relu", add("Add", add("MatMul", x, add.weight(_WIDTH, _WIDTH)), add.weight(_WIDTH)))
        x = add("Softmax", add("Add", x, add("MatMul", hidden, add.weight(_WIDTH, _WIDTH))))
    return x


def layout(add, count):
    """Transposes and reshapes between pointwise operators."""
    x, flat, square = "x", add.constant([-1]), add.constant([-1, _WIDTH])
    for _ in range(count // 6):
        x = add("Transpose", add("Sigmoid", add("Transpose", x)))
        x = add("Reshape", add("Neg", add("Reshape", x, flat)), square)
    return x


def outputs(add, count):
    return [add("Relu", add("Add", "x", add.weight(_WIDTH))) for _ in range(count // 2)]


def appending(add, count):
    """An unrolled recurrence, each of whose results is joined to those before."""
    x = joined = "x"
    for _ in range(count // 3):
        x = add("Tanh", add("MatMul", x, add.weight(_WIDTH, _WIDTH)))
        joined = add("Concat", joined, x, axis=0)
    return joined


SHAPES = {shape.__name__: shape for shape in (chain, shared, fan, late_sum, residual, layout, outputs, appending)}


def make_model(shape, count, batch):
    network = Network()
    results = list(map(helper.make_empty_tensor_value_info, np.ravel(SHAPES[shape](network, count)).tolist()))
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, _WIDTH])
    graph = helper.make_graph(network.nodes, shape, [given], results, network.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def _usage():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return time.process_time() + children.ru_utime + children.ru_stime, int(status["VmHWM"].split()[0]) / 1024


def measure(path):
    import tensorkiln

    tensorkiln.load(make_model("residual", 6, 2), threads=1)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is resident
    before = _usage()
    model = tensorkiln.load(path, threads=1)
    cost = [after - earlier for after, earlier in zip(_usage(), before, strict=True)]
    model.run({"x": np.ones((2, _WIDTH), np.float32)})
    print(json.dumps(cost))


def cost(shape, count, batch):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(make_model(shape, count, batch))
        command, environment = (
            [sys.executable, __file__, "--measure", path],
            os.environ | {"TENSORKILN_CACHE_BYTES": "0"},
        )
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--nodes", type=int, default=6000, help="in the smaller graph")
    parser.add_argument("--open", action="store_true", help="leave the batch size open")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    worst = 0
    for shape in options.shapes:
        batch = "batch" if options.open else 2
        before, large, after = (cost(shape, options.nodes * factor, batch) for factor in (1, 10, 1))
        small = np.mean([before, after], axis=0)  # the machine's speed drifts
        ratios = [more / less for less, more in zip(small, large, strict=True)]
        print(
            f"{shape:9} {small[0]:6.2f} s {large[0]:7.2f} s  x{ratios[0]:<5.1f}"
            f" {small[1]:5.0f} MiB {large[1]:5.0f} MiB  x{ratios[1]:.1f}",
            flush=True,
        )
        worst = max(worst, *ratios)
    return int(worst > _LARGEST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
