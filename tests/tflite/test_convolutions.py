import numpy as np
import pytest
from support.tflite_models import Tensor, assert_like_litert, floats, integers, result, schema, single_operator


def strided(kind, padding="SAME", stride=(2, 1), **fields):
    return schema(kind, padding=padding, stride_h=stride[0], stride_w=stride[1], **fields)


@pytest.mark.parametrize(("padding", "depth", "dilation"), [("SAME", 4, 1), ("VALID", 4, 2), ("SAME", 2, 2)])
def test_conv_of_floats(padding, depth, dilation):
    options = strided("Conv2DOptions", padding, dilation_w_factor=dilation, fused_activation_function="RELU6")
    x = Tensor(floats(2, 8, 7, 4), open_axes=(0, 1, 2))
    assert_like_litert(*single_operator("CONV_2D", x, floats(6, 3, 2, depth), floats(6), options=options))


def test_conv_of_int8_per_channel():
    scales = np.linspace(0.002, 0.01, 6, dtype=np.float32)
    x, weights = Tensor(integers(np.int8, 1, 8, 7, 4), 0.05, -9), integers(np.int8, 6, 3, 3, 4, within=127)
    bias = Tensor(integers(np.int32, 6, within=9000), scales * np.float32(0.05))
    operands, options = (x, Tensor(weights, scales), bias), strided("Conv2DOptions")
    assert_like_litert(*single_operator("CONV_2D", *operands, outputs=result(np.int8, 0.2, 5), options=options))
