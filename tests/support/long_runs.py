"""Models for the tests of threads, processes and deadlines. Importing this is cheap."""

import numpy as np
import onnx.parser

FOREVER = 2**62
X = np.random.default_rng(0).standard_normal((200, 200), np.float32) / 15


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}').SerializeToString()


def looping(step="t = MatMul (v, x) w = Tanh (t)", outputs="y", after=""):
    """Takes `step` from v to w, `count` times. By default a step is work for several threads."""
    return parse(f"""g (int64 count, float[200, 200] x) => ({outputs}) {{
        y = Loop (count, "", x) <body = b (int64 i, bool c, v) => (c, w) {{ {step} }}>
        {after}
    }}""")


FALLING_BACK = looping("text = Cast <to = 8> (i) same = Cast <to = 1> (text) w = Add (v, same)")
DRAWING = looping(outputs="y, drawn", after="drawn = RandomUniform <shape = [4], seed = 1.0> ()")


def feeds(count):
    return {"count": np.array(count), "x": X}


def answer(model):
    return model.run(feeds(3))["y"].tobytes()
