"""Small MNN models. Each function fills a `Net`, and gives its outputs with what they must be for its feeds."""

import numpy as np

from support.mnn_models import Net, compressed

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def built(name):
    """The file, its feeds, and the right results by name."""
    results = CASES[name](net := Net())
    return net.file(*results), net.feeds, {net.names[x]: np.asarray(want) for x, want in results.items()}


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def codes(*shape, most=127):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype("i1")


def windows(x, taps, stride, pads, fill=0.0):
    """[batch, channels, rows, columns, *taps]."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, taps, (2, 3))[:, :, ::stride, ::stride]


def conv(x, weights, bias=0, stride=1, pads=(0, 0, 0, 0), fill=0.0):
    met = windows(x, weights.shape[2:], stride, pads, fill)
    groups = x.shape[1] // weights.shape[1]
    met, grouped = met.reshape(len(x), groups, -1, *met.shape[2:]), weights.reshape(groups, -1, *weights.shape[1:])
    sums = np.einsum("ngchwyx,gocyx->ngohw", met, grouped)
    return (sums.reshape(len(x), len(weights), *sums.shape[3:]) + np.reshape(bias, (-1, 1, 1))).astype("f4")


def picture(net, *shape):
    return net.input("x", x := floats(*shape), "NC4HW4"), x


@case
def convolutions(net):
    (at, x), w, b = picture(net, 2, 4, 7, 6), floats(6, 2, 3, 2), floats(6)
    strided = {"group": 2, "stride_x": 2, "stride_y": 2}
    each = floats(4, 1, 3, 3)
    return {
        net.conv(at, w.shape, common=strided | {"pad_y": 1, "relu": True}, weight=w, bias=b): conv(
            x, w, b, 2, (1, 0, 1, 0)
        ).clip(0),
        net.conv(at, w.shape, common=strided | {"pads": [2, 1, 0, 3], "pad_x": 9}, weight=w, bias=b): conv(
            x, w, b, 2, (2, 1, 0, 3)
        ),
        net.conv(
            at,
            each.shape,
            "ConvolutionDepthwise",
            strided | {"group": 4, "pad_mode": "SAME", "relu6": True},
            weight=each,
            bias=b[:4],
        ): conv(x, each, b[:4], 2, (1, 0, 1, 1)).clip(0, 6),
    }


@case
def transposed_convolution(net):
    (at, x), w, b = picture(net, 1, 3, 4, 5), floats(3, 2, 3, 3), floats(2)
    spread = np.zeros((1, 3, 7, 9), "f4")
    spread[..., ::2, ::2] = x
    flipped, strided = w.swapaxes(0, 1)[..., ::-1, ::-1], {"stride_x": 2, "stride_y": 2}
    return {
        net.conv(at, (2, 3, 3, 3), "Deconvolution", strided | more, weight=w, bias=b): conv(spread, flipped, b, 1, pads)
        for more, pads in (
            ({"pad_x": 1, "pad_y": 1, "out_pads": [1, 0]}, (1, 1, 2, 1)),
            ({"pad_mode": "SAME"}, (2, 2, 1, 1)),
        )
    }


@case
def layouts(net):
    net.source = "TENSORFLOW"
    at, w = net.input("x", x := floats(1, 4, 6, 3), "NHWC"), floats(5, 3, 1, 1)
    packed, y = net.conv(net.convert(at, "NC4HW4"), w.shape, weight=w, bias=np.zeros(5)), x @ w[..., 0, 0].T
    turned = net.add("Reshape", [packed, [1, 2, 6, 10]], "Reshape", order="NHWC")
    return {
        packed: y.transpose(0, 3, 1, 2),
        net.convert(packed, "NHWC"): y,
        net.convert(turned, "NHWC"): y.reshape(1, 2, 6, 10),
        net.add("Shape", [packed]): np.array(y.shape, "i4"),
        net.convert(net.add("Reshape", [at], "Reshape", dims=[0, -1]), "NC4HW4"): x.reshape(1, -1),
    }


@case
def product_of_open_rows(net):
    at, w, b = net.input("x", x := floats(1, 5, 16), dims=[1, -1, 16]), floats(8, 16, 1, 1), floats(8)
    pixels = net.convert(net.add("Reshape", [at, [-1, 16, 1, 1]], "Reshape"), "NC4HW4")
    product = net.convert(net.conv(pixels, w.shape, weight=w, bias=b), "NCHW")
    shape = net.add("Concat", [net.add("SliceTf", [net.add("Shape", [at]), [0], [2]]), [8]], "Axis", axis=0)
    rows, y = net.add("Reshape", [product, shape], "Reshape"), x @ w[..., 0, 0].T + b
    normal = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-3)
    return {net.add("LayerNorm", [rows], "LayerNorm", axes=[-1], epsilon=1e-3, gamma=b, beta=-b): normal * b - b}


@case
def softmax_of_a_converted_classifier(net):
    at, x = picture(net, 1, 3, 6, 6)
    pooled, powers = net.add("Pooling", [at], "Pool", is_global=True), np.exp(x.max((2, 3), keepdims=True))
    return {net.add("Softmax", [pooled], "Axis", axis=-1): powers / powers.sum()}


@case
def pools(net):
    at, x = picture(net, 1, 3, 6, 6)

    def pool(kernel, **more):
        return net.add("Pooling", [at], "Pool", kernel_x=kernel, kernel_y=kernel, stride_x=2, stride_y=2, **more)

    def met(pads, fill):
        return windows(x, (3, 3), 2, pads, fill)

    counted = windows(np.ones((1, 1, 8, 8), "f4"), (3, 3), 2, (0, 0, 1, 1)).sum((4, 5))
    return {
        pool(3): met((0, 0, 1, 1), -np.inf).max((4, 5)),
        pool(3, ceil=False): met((0, 0, 0, 0), 0).max((4, 5)),
        pool(3, type="AVEPOOL", pad_x=1, pad_y=1): met((1, 1, 2, 2), 0).sum((4, 5)) / counted,
        pool(3, type="AVEPOOL", pads=[1, 1, 1, 1], ceil=False): np.nanmean(met((1, 1, 1, 1), np.nan), (4, 5)),
        pool(3, type="AVEPOOL", pad_mode="SAME"): np.nanmean(met((0, 0, 1, 1), np.nan), (4, 5)),
        pool(7, type="AVEPOOL"): x.mean((2, 3), keepdims=True),
        pool(0, is_global=True): x.max((2, 3), keepdims=True),
    }


@case
def caffe_layers(net):
    net.source = "CAFFE"
    (at, x), v = picture(net, 1, 5, 4, 4), floats(5)
    column, w = v.reshape(5, 1, 1), floats(3, 80)
    squares = np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)])
    across, within = squares[:, :5] + squares[:, 1:6] + squares[:, 2:], windows(x * x, (3, 3), 1, (1,) * 4).sum((4, 5))
    front, back = net.add("Slice", [at], "Slice", axis=2, points=[1], count=2)
    plain = net.convert(at, "NCHW")
    return {
        net.add("Scale", [at], "Scale", scale=v, bias=-v): x * column - column,
        net.add("PReLU", [at], "PRelu", slope=v): np.where(x > 0, x, x * column),
        net.add("ReLU", [at], "Relu", slope=0.25): np.maximum(x, x / 4),
        net.add("Eltwise", [at, at], "Eltwise", type="SUM", coefficients=[1, -3]): -2 * x,
        net.add("LRN", [at], "LRN", local_size=3, alpha=0.6, beta=0.75): x * (1 + 0.2 * across) ** -0.75,
        net.add("LRN", [at], "LRN", region_type=1, local_size=3, alpha=0.9, beta=0.75): x * (1 + 0.1 * within) ** -0.75,
        net.add("Normalize", [at], "Normalize", epsilon=1e-3, scale=v): x / np.sqrt((x * x).sum(1) + 1e-3) * column,
        net.add("Crop", [at, back], "Crop", offsets=[1, 0]): x[:, :, 1:],
        front: x[:, :, :1],
        net.add("Permute", [plain], "Permute", dims=[0, 2, 3, 1]): x.transpose(0, 2, 3, 1),
        net.add("Flatten", [plain], "Flatten", axis=1, end_axis=2): x.reshape(1, 20, 4),
        net.add("Threshold", [at], "ELU", alpha=0.5): (x > 0.5).astype("f4"),
        net.add("InnerProduct", [at], "InnerProduct", output_count=3, weight=w, bias=v[:3], axis=1): x.reshape(1, -1)
        @ w.T
        + v[:3],
    }


@case
def resizing(net):
    at, x = picture(net, 1, 2, 3, 4)

    def linear(rows, columns):
        tall = np.apply_along_axis(lambda line: np.interp(rows, range(3), line), 2, x)
        return np.apply_along_axis(lambda line: np.interp(columns, range(4), line), 3, tall).astype("f4")

    rows, columns = np.arange(6), np.arange(8)
    return {
        net.add("Interp", [at], "Interp", resize_type=1, width_scale=2, height_scale=2): x.repeat(2, 2).repeat(2, 3),
        net.add("Interp", [at, [6, 8]], "Interp", resize_type=2, align_corners=True): linear(
            rows * 2 / 5, columns * 3 / 7
        ),
        net.add("Interp", [at, [1.0, 1, 2, 2]], "Interp", resize_type=2, transform="HalfPixels"): linear(
            rows / 2 - 0.25, columns / 2 - 0.25
        ),
        net.add("Resize", [at], "Resize", x_scale=2, y_scale=2): linear(rows / 2, columns / 2),
    }


@case
def caffe_detector(net):
    """Each of two positions has two squares. The first two overlap, and the third is moved to the right."""
    net.source = "CAFFE"
    at, _ = picture(net, 1, 1, 1, 2)
    sizes = {"min_sizes": [8], "max_sizes": [12.5], "image_width": 40, "image_height": 20}
    priors = net.add("PriorBox", [at, at], "PriorBox", **sizes, variances=[0.1, 0.1, 0.2, 0.2], offset=0.5)
    corners = np.array([[6, 6, 14, 14], [5, 5, 15, 15], [26, 6, 34, 14], [25, 5, 35, 15]], "f4") / np.float32(
        [40, 20] * 2
    )
    offsets, scores = np.zeros((1, 16, 1, 1), "f4"), np.float32([[0, 0.8, 0], [0, 0.9, 0], [0, 0, 0.95], [0.9, 0.1, 0]])
    offsets[0, 8] = 5
    inputs = [
        net.input(name, x, "NC4HW4") for name, x in (("offsets", offsets), ("scores", scores.reshape(1, 12, 1, 1)))
    ]
    options = {"class_count": 3, "most_overlap": 0.45, "keep_top_k": 2, "least_score": 0.25}
    found = net.add("DetectionOutput", [*inputs, priors], "DetectionOutput", **options, share_location=1, code_type=2)
    return {
        priors: np.stack([corners, np.tile(np.float32([0.1, 0.1, 0.2, 0.2]), (4, 1))]).reshape(1, 2, 16, 1),
        found: np.float32([[[[2, 0.95, *corners[2] + [0.1, 0, 0.1, 0]], [1, 0.9, *corners[1]]]]]),
    }


@case
def integers_and_slices(net):
    at = net.input("x", x := np.arange(-12, 12, dtype="i4").reshape(4, 6), dims=[-1, 6])
    is_small = net.binary("LESS", at, np.int32(3))
    _, rest = net.add("Slice", [at], "Slice", axis=1, points=[2, 4], source="TENSORFLOW", count=2)
    return {
        is_small: (x < 3).astype("i4"),
        net.add("Select", [is_small, at, net.binary("MOD", at, np.int32(5))]): np.where(x < 3, x, x % 5),
        net.binary("REALDIV", at, np.int32(5)): np.trunc(x / 5).astype("i4"),
        net.add("StridedSlice", [at, [-1], [-(2**30)], [0], [-2]], "StridedSliceParam", from_type=1): x[::-2],
        net.add("StridedSlice", [at, [1, 0], [2, 0], [1, 2]], "StridedSliceParam", shrink_axis_mask=1, end_mask=2): x[
            1, ::2
        ],
        net.add("GatherV2", [at, [5, 0], np.int32(1)]): x[:, [5, 0]],
        net.add("Padding", [at, [0, 0, 2, 1]], "PadParam", mode="REFLECT"): np.pad(x, [(0, 0), (2, 1)], "reflect"),
        net.add("Reduction", [at], "ReductionParam", operation="MAXIMUM", dims=[0]): x.max(0),
        rest: x[:, 2:],
    }


@case
def compressed_weights(net):
    (at, x), b = picture(net, 1, 64, 2, 2), floats(4)
    shape, results = (4, 64, 1, 1), {}
    q, few, scales, least = codes(*shape), codes(*shape, most=7), abs(floats(8)) / 50, floats(8)
    rare, runs = np.where(abs(q) > 100, q, 0), few.reshape(8, -1)
    half = floats(*shape).astype("f2")
    for form, weights in (
        (compressed(q, scales[:4]), q * scales[:4, None, None, None]),
        (compressed(rare, scales[:4], sparse=True), rare * scales[:4, None, None, None]),
        (
            compressed(few, np.stack([least, scales], 1), read_type=4, lowest=-8),
            (runs + 8) * scales[:, None] + least[:, None],
        ),
        (compressed(few // 2, scales), runs // 2 * scales[:, None]),
        ({"type": 4, "buffer": q.view("u1"), "alpha": scales[:4], "factor": 1.0}, q * scales[:4, None, None, None]),
        ({"type": 3, "buffer": half.ravel().view("u1")}, half.astype("f4")),
        ({"index": [3, 70, 255], "alpha": least[:3], "weight_size": 256}, np.bincount([3, 70, 255], least[:3])),
    ):
        results[net.conv(at, shape, compressed=form, bias=b)] = conv(x, weights.reshape(shape), b)
    return results


def _rounded(x, lowest=-127):
    return np.rint(x).clip(lowest, 127).astype("f4")


@case
def old_int8(net):
    (at, x), w, each = picture(net, 1, 8, 5, 5), codes(8, 8, 3, 3), codes(8, 1, 3, 3)
    bias, scales, bounds = codes(8).astype("i4") * 9, (1 + abs(floats(8))) / 2000, {"clamp_min": -127}
    first, q = net.add("FloatToInt8", [at], "QuantizedFloatParam", tensor_scale=[32] * 8, **bounds), _rounded(x * 32)
    for operator, weights, more in (("ConvInt8", w, {"relu": True}), ("DepthwiseConvInt8", each, {"group": 8})):
        integers = {"weight": weights, "bias": bias, "scale": scales * (4 if weights is each else 1), **bounds}
        first = net.conv(first, weights.shape, operator, {"pad_x": 1, "pad_y": 1, **more}, integers=integers)
        q = _rounded(
            conv(q, weights, bias, 1, (1,) * 4) * integers["scale"][:, None, None], 0 if weights is w else -127
        )
    return {net.add("Int8ToFloat", [first], "QuantizedFloatParam", tensor_scale=scales): q * scales[:, None, None]}


@case
def old_int8_with_zero_points(net):
    (at, x), w, bias, scales = (
        picture(net, 1, 8, 5, 5),
        codes(4, 8, 3, 3),
        codes(4).astype("i4") * 9,
        np.full(4, 2**-11, "f4"),
    )
    given = net.add("FloatToInt8", [at], "QuantizedFloatParam", tensor_scale=[32], zero_point=-20)
    integers = {"weight": w, "bias": bias, "scale": scales, "zero_point": -20, "output_zero_point": 7}
    sums = net.conv(given, w.shape, "ConvInt8", {"pad_x": 1, "pad_y": 1}, integers=integers)
    q = _rounded(conv(_rounded(x * 32 - 20, -128), w, bias, 1, (1,) * 4, fill=-20) * scales[0], -128)
    return {net.add("Int8ToFloat", [sums], "QuantizedFloatParam", tensor_scale=[0.5], zero_point=7): (q - 7) / 2}


@case
def new_int8(net):
    (at, x), w, scales = picture(net, 1, 8, 5, 5), codes(4, 8, 3, 3), np.float32([1, 2, 4, 1]) / 1024
    bias = np.float32([1, -2, 0.5, 0])
    form = compressed(w, scales, scale_in=1 / 32, scale_out=1 / 16)
    net.describe(at, 1 / 32, 5)
    y = net.conv(
        at,
        w.shape,
        common={"pad_x": 1, "pad_y": 1},
        compressed=form,
        bias=bias,
        integers={"zero_point": 5, "output_zero_point": -9},
    )
    real = conv((_rounded(x * 32 + 5) - 5) / 32, w * scales[:, None, None, None], bias, 1, (1,) * 4)
    return {net.convert(net.describe(y, 1 / 16, -9), "NCHW"): (_rounded(np.rint(real * 16) - 9) + 9) / 16}


def _aliases(*groups):
    return [{"names": group} for group in groups]


@case
def branches(net):
    at = net.input("x", x := floats(2, 3))
    for name, function in (("then", "ADD"), ("else", "MUL")):
        inner = Net()
        net.include(
            name,
            inner,
            inner.add(
                "BinaryOp", [inner.input(f"{name} x"), np.float32(3)], "BinaryOp", function=function, names=[name]
            ),
        )
    wiring = {
        "then_graph": "then",
        "else_graph": "else",
        "inputs": _aliases([], ["then x", "else x"]),
        "outputs": _aliases(["then", "else"]),
    }
    flags = [net.input(name, np.array([flag], "i4")) for name, flag in (("yes", 1), ("no", 0))]
    return {
        net.add("If", [flag, at], "IfParam", **wiring): want for flag, want in zip(flags, (x + 3, x * 3), strict=True)
    }


@case
def counted_loop(net):
    at, body = net.input("x", x := floats(4, 3), dims=[-1, 3]), Net()
    turn, going = (body.input(name, np.zeros((), "i4")) for name in ("turn", "going"))
    table, total = body.input("table"), body.input("total")
    total = body.binary("ADD", total, body.add("GatherV2", [table, turn]))
    net.include("body", body, going, table, total, body.add("Identity", [total]))
    count = net.add("SliceTf", [net.add("Shape", [at]), [0], [1]])
    _, last, sums = net.add(
        "While", [count, np.int32(1), at, np.zeros(3, "f4")], "WhileParam", body_graph="body", count=3
    )
    return {last: x.sum(0), sums: x.cumsum(0)}


@case
def tested_loop(net):
    at, limit, test, body = net.input("x", x := floats(3)), net.input("limit", np.array([3], "i4")), Net(), Net()
    net.include("test", test, test.binary("LESS", *(test.input(name, np.zeros(1, "i4")) for name in ("i", "n"))))
    steps = (("ADD", body.input("j", np.zeros(1, "i4")), [1], "next j"), ("MUL", body.input("y"), [2.0], "next y"))
    net.include(
        "body", body, *(body.add("BinaryOp", [a, b], "BinaryOp", function=f, names=[name]) for f, a, b, name in steps)
    )
    wiring = {
        "inputs": _aliases(["i", "j"], ["n"], ["y"]),
        "updates": _aliases(["next j", "i"], ["next j", "j"], ["next y", "y"]),
    }
    return {
        net.add(
            "While", [[0], limit, at], "WhileParam", cond_graph="test", body_graph="body", outputs=["next y"], **wiring
        ): x * 8
    }
