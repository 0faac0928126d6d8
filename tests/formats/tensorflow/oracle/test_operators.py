"""Each operator agrees with TensorFlow's."""

import inspect
import itertools

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

from support.tensorflow_oracle import check_graph  # noqa: E402

raw = tf.raw_ops
draws = np.random.default_rng(0)


def floats(*shape):
    return draws.normal(size=shape).astype(np.float32)


def integers(*shape, low=-9, high=10):
    return draws.integers(low, high, shape).astype(np.int32)


def each(names, *operands, **attributes):
    """Applies operators whose operands are in TensorFlow's order."""

    def apply(name):
        keywords = inspect.signature(getattr(raw, name)).parameters
        return getattr(raw, name)(**dict(zip(keywords, operands, strict=False)), **attributes)

    return [apply(name) for name in names.split()]


def first(x):
    return tf.transpose(x, (0, 3, 1, 2))


UNARY = """Abs Neg Asinh Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Sigmoid Sign Sin Sinh Tan Tanh Round Rint
    Square Relu Relu6 Elu Selu Softplus Softsign Softmax LogSoftmax LeakyRelu ZerosLike OnesLike Snapshot StopGradient
    PreventGradient Shape Size Rank L2Loss MatrixDiag Reciprocal Inv"""
BINARY = """Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod Mod TruncateMod Minimum Maximum Less LessEqual Greater
    GreaterEqual Equal NotEqual SquaredDifference"""
IMAGE, VOLUME, BOXES = floats(2, 9, 8, 4), floats(1, 4, 5, 6, 2), draws.random((30, 4), np.float32)
SPECIAL = np.array([0, np.nan, np.inf, -np.inf, 1.5, 2.5], np.float32)

CASES = {
    "unary": (lambda x: each(UNARY, x), floats(3, 5) * 3),
    "domains": (lambda x: each("Acos Asin Atanh Log Log1p Sqrt Rsqrt", x) + each("Acosh", x + 1), BOXES),
    "special": (lambda x: each("IsNan IsInf IsFinite Round", x), SPECIAL),
    "binary": (lambda x, y: each(BINARY + " Atan2", x, y) + each("Pow", abs(x), y), floats(3, 4), floats(4)),
    "integers": (
        lambda x, y: each(
            BINARY.replace("RealDiv", "") + " BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", x, y
        ),
        integers(5, 4),
        np.array([-3, 2, 5, 40], np.int32),
    ),
    "no NaN": (lambda x, y: each("DivNoNan MulNoNan", x, y), SPECIAL, np.array([0, 0, 0, 0, 2, 3], np.float32)),
    "logic": (
        lambda x, y: [each("LogicalAnd LogicalOr", x, y), ~x, each("Any All", x, [1]), tf.where(x)],
        floats(3, 4) > 0,
        floats(3, 4) > 0,
    ),
    "select": (
        lambda c, x: [each("Select SelectV2", c, x, -x), tf.add_n([x, x, x]), each("ClipByValue", x, -0.5, 0.7)],
        floats(4) > 0,
        floats(4, 4),
    ),
    "casts": (
        lambda x: [
            [tf.cast(x, dtype) for dtype in ("int32", "int64", "bool", "float16", "float64")],
            tf.bitcast(x, tf.uint8),
            raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 2.0]),
        ],
        floats(7) * 4,
    ),
    "constants": (
        lambda: (
            [tf.constant(3, dtype, (2, 3)) for dtype in ("float16", "float64", "int8", "uint16", "int64", "uint64")]
            + [tf.constant(True, shape=(2,)), tf.constant(-7), tf.zeros((0, 2)), tf.constant([True, False])]
        ),
    ),
    "reductions": (
        lambda x: [
            [
                each("Sum Prod Max Min Mean", x, axes, keep_dims=keep)
                for axes in ([-1], [0, 2], 1)
                for keep in (False, True)
            ],
            each("ArgMax ArgMin", x, -2) + each("ArgMax", x, 0, output_type=tf.int32),
            each("Cumsum Cumprod", x, 1) + each("Cumsum", x, -1, exclusive=True, reverse=True),
            tf.reduce_mean(tf.cast(x * 9, tf.int32), 1),
        ],
        floats(2, 3, 4),
    ),
    "segments": (
        lambda x: (
            each("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax", x, [2, -1, 0, 2], 3)
            + each("SegmentSum", x, [0, 0, 2, 2])
        ),
        floats(4, 3),
    ),
    "slices": (
        lambda x: [x[1], x[..., ::-2], x[:, None, 2:-1, 0], x[-1, 7:1:-3], tf.slice(x, [0, 1, 2, 0], [-1, 2, 3, -1])],
        IMAGE,
    ),
    "joins": (
        lambda x: [
            tf.concat([x, x * 2], -2),
            raw.Concat(concat_dim=1, values=[x, -x]),
            tf.stack([x, -x], -1),
            tf.unstack(x, axis=3),
            tf.split(x, 3, 1),
            tf.split(x, [1, -1, 2], 2),
            tf.identity_n([x, -x]),
            raw.ShapeN(input=[x, x[0]], out_type=tf.int64),
        ],
        IMAGE,
    ),
    "rearranging": (
        lambda x: [
            tf.reshape(x, (-1, 4)),
            tf.squeeze(x[:1, :, :1]),
            tf.squeeze(x[:1, :, :1], [-2]),
            tf.expand_dims(x, -1),
            tf.tile(x, [1, 2, 1, 3]),
            tf.reverse(x, [1, -1]),
            tf.reverse_sequence(x, [3, 9], 1, 0),
            tf.broadcast_to(x[:, :1], (3, 2, 5, 8, 4)),
            tf.broadcast_dynamic_shape(tf.shape(x), [5, 1, 1, 1, 1]),
            [tf.pad(x, [[0, 0], [1, 2], [3, 0], [0, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
            tf.pad(x, [[0, 1]] * 4, constant_values=x[0, 0, 0, 0]),
            tf.fill([2, 3], x[0, 0, 0, 0]),
            tf.range(x[0, 0, 0, 0], 5.0, 0.75),
            tf.ensure_shape(tf.debugging.check_numerics(x, ""), (2, None, 8, 4)),
        ],
        IMAGE,
    ),
    "blocks": (
        lambda x: [
            tf.nn.depth_to_space(x, 2),
            tf.nn.space_to_depth(x[:, 1:], 2),
            tf.batch_to_space(tf.space_to_batch_nd(x, [2, 3], [[1, 0], [0, 1]]), [3, 2], [[0, 2], [1, 0]]),
            tf.nn.atrous_conv2d(x, floats(3, 3, 4, 5), 2, "SAME"),
        ],
        IMAGE,
    ),
    "gathers": (
        lambda x, at: [
            each("Gather", x, at % 2),
            raw.GatherV2(params=x, indices=at, axis=-2),
            raw.GatherV2(params=x, indices=at, axis=2, batch_dims=1),
            tf.gather_nd(x, at % 2),
            tf.one_hot(at - 1, 3, 2.0, -1.0, 1),
            tf.scatter_nd(at[..., None], x[:, :3], (5, 8, 4)),
            each(
                "TensorScatterUpdate TensorScatterAdd TensorScatterMin TensorScatterMax", x, [[1, 2], [0, 5]], x[0, :2]
            ),
            each("SparseToDense", [[0, 1], [2, 0]], [3, 2], x[0, 0, 0, :2], 7.0),
            tf.math.invert_permutation([2, 0, 1]),
        ],
        IMAGE,
        integers(2, 3, low=0, high=4),
    ),
    "diagonals": (
        lambda x: [
            [tf.linalg.band_part(x, *widths) for widths in ((-1, 0), (1, 2), (0, -1))],
            tf.linalg.set_diag(x, x[:, 0, :3]),
            tf.linalg.diag(x),
            tf.linalg.diag(x, num_rows=4, num_cols=6, padding_value=2),
        ],
        floats(2, 3, 4),
    ),
    "selection": (
        lambda x, n: [tf.math.top_k(x, 3), tf.unique(n), raw.ListDiff(x=n, y=[1, 2, -4])],
        floats(3, 7),
        integers(20, low=-4, high=5),
    ),
    "products": (
        lambda x, y: [
            [tf.matmul(x[0], y, transpose_a=a, transpose_b=b) for a in (False, True) for b in (False, True)],
            tf.matmul(x, y[None], adjoint_a=True),
            raw.BatchMatMul(x=x, y=x, adj_y=True),
            raw.BatchMatMulV3(x=x, y=y, Tout=tf.float32),
            tf.einsum("bij,kj->kbi", x, y),
        ],
        floats(2, 4, 4),
        floats(4, 4),
    ),
    "convolutions": (
        lambda x: [
            [
                [
                    tf.nn.conv2d(x, floats(3, 2, 4, 5), strides, padding),
                    raw.DepthwiseConv2dNative(
                        input=x, filter=floats(3, 3, 4, 2), strides=[1, strides, strides, 1], padding=padding
                    ),
                    tf.nn.max_pool2d(x, (3, 2), strides, padding),
                    tf.nn.avg_pool2d(x, (3, 2), strides, padding),
                    each("MaxPoolV2", x, [1, 2, 3, 1], [1, strides, 1, 1], padding=padding),
                    [
                        tf.nn.max_pool_with_argmax(x, 3, strides, padding, include_batch_in_index=on)
                        for on in (False, True)
                    ],
                ]
                for strides, padding in itertools.product((1, 2, 3), ("SAME", "VALID"))
            ],
            tf.nn.conv2d(x, floats(3, 3, 4, 5), 1, "SAME", dilations=(2, 3)),
            tf.nn.conv2d(x, floats(3, 3, 2, 6), (2, 1), [[0, 0], [1, 2], [0, 3], [0, 0]]),
            tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            tf.nn.avg_pool2d(x, (9, 8), 1, "VALID"),
        ],
        IMAGE,
    ),
    "transposed convolutions": (
        lambda x: [
            tf.nn.conv2d_transpose(x, floats(3, 4, 5, 4), (2, *size, 5), 2, padding)
            for size, padding in (((18, 16), "SAME"), ((17, 15), "SAME"), ((19, 18), "VALID"), ((20, 19), "VALID"))
        ],
        IMAGE,
    ),
    "volumes": (
        lambda x: [
            tf.nn.conv3d(x, floats(2, 3, 3, 2, 3), [1, 1, 2, 2, 1], "SAME"),
            tf.nn.conv3d_transpose(x, floats(2, 3, 3, 3, 2), (1, 8, 10, 12, 3), 2, "SAME"),
            tf.nn.max_pool3d(x, 2, 2, "SAME"),
            tf.nn.avg_pool3d(x, 3, 2, "SAME"),
        ],
        VOLUME,
    ),
    "normalisations": (
        lambda x, v: [
            each("FusedBatchNorm", x, *tf.unstack(v), is_training=False)[0][0],
            each("FusedBatchNormV3", first(x), *tf.unstack(v), is_training=False, data_format="NCHW", epsilon=0.1)[0][
                :3
            ],
            each("FusedBatchNormV3", x, *tf.unstack(v))[0][:3],
            each("FusedBatchNormV2", x, *tf.unstack(v), exponential_avg_factor=0.25)[0][:3],
            tf.nn.bias_add(x, v[0]),
            tf.nn.bias_add(first(x), v[0], "NCHW"),
            each("LRN", x) + each("LRN", x, depth_radius=1, bias=2.0, alpha=0.1, beta=0.75),
        ],
        IMAGE,
        abs(floats(4, 4)) + 0.1,
    ),
    "resizes": (
        lambda x: (
            [
                each(
                    "ResizeBilinear ResizeNearestNeighbor ResizeBicubic", x, size, align_corners=a, half_pixel_centers=h
                )
                for size in ((18, 13), (4, 8), (1, 21))
                for a, h in ((False, False), (True, False), (False, True))
            ]
            + each("ResizeBilinear", tf.cast(abs(x) * 50, tf.uint8), (5, 11))
        ),
        IMAGE,
    ),
    "crops": (
        lambda x, boxes: [
            tf.image.crop_and_resize(x, boxes, [0, 1] * 15, size, method, -2.0)
            for size in ((3, 4), (1, 2))
            for method in ("bilinear", "nearest")
        ],
        IMAGE,
        BOXES * 1.4 - 0.2,
    ),
    "suppression": (
        lambda boxes, scores: [
            each("NonMaxSuppression", boxes, scores, 20, iou_threshold=0.2),
            each("NonMaxSuppressionV2", boxes, scores, 5, 0.3),
            each("NonMaxSuppressionV3", boxes, scores, 20, 0.3, 0.1),
            [
                each("NonMaxSuppressionV4", boxes, scores, 20, 0.3, 0.1, pad_to_max_output_size=on)
                for on in (False, True)
            ],
            [each("NonMaxSuppressionV5", boxes, scores, 20, *rest) for rest in ((0.0, 0.1, 0.0), (0.2, 0.1, 0.5))],
            each("NonMaxSuppressionV5", boxes, scores, 20, 0.3, 0.1, 0.0, pad_to_max_output_size=True),
        ],
        BOXES,
        floats(30),
    ),
    "fake quantisation": (
        lambda x, ends: [
            each("FakeQuantWithMinMaxArgs", x),
            each("FakeQuantWithMinMaxArgs", x, min=0.5, max=2.0, num_bits=4, narrow_range=True),
            [each("FakeQuantWithMinMaxVars", x, low, high) for low, high in ((-ends[0], ends[1]), (0.0, 0.0))],
            [each("FakeQuantWithMinMaxVarsPerChannel", x, -ends, ends, narrow_range=on) for on in (False, True)],
        ],
        floats(5, 60) * 2,
        abs(floats(60)) + 0.1,
    ),
    "spectra": (
        lambda x: [
            [f(tf.signal.stft(x, 60, 25)) for f in (tf.abs, tf.math.real, tf.math.imag)],
            tf.signal.irfft(tf.signal.rfft(x)),
        ],
        floats(2, 300),
    ),
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_operators(name, backend):
    build, *arrays = CASES[name]
    check_graph(build, arrays, backend=backend, tolerance=1e-5)


@pytest.mark.parametrize(("channels", "samples"), [(-1, -1), (1, 3000), (3, 5000)])
@pytest.mark.parametrize(("window", "squared"), [(640, True), (256, False)])
def test_audio_front_end(channels, samples, window, squared):
    def build(file):
        sound, rate = tf.audio.decode_wav(file, channels, samples)
        spectrogram = raw.AudioSpectrogram(input=sound, window_size=window, stride=200, magnitude_squared=squared)
        other = {"lower_frequency_limit": 125.0, "upper_frequency_limit": 3800.0, "filterbank_channel_count": 23}
        return sound, rate, spectrogram, each("Mfcc", spectrogram, rate), each("Mfcc", spectrogram, rate, **other)

    files = [tf.audio.encode_wav(floats(count, 2) / 4, rate).numpy() for count, rate in ((4000, 16000), (3500, 8000))]
    check_graph(build, *([np.array(file, object)] for file in files), backend="cpu", tolerance=1e-5)
