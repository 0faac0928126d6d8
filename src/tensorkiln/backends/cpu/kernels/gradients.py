"""The gradient of a convolution's weights: a product whose depth is the pixels, of a view that unrolls nothing."""

from __future__ import annotations

import itertools
import math

from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.gemm.blocking import write_product
from tensorkiln.backends.cpu.llvm.vectors import Variable
from tensorkiln.backends.cpu.lowering import Lowering, Site, lowers
from tensorkiln.codegen.scalar.conversions import is_native
from tensorkiln.ir import symbols
from tensorkiln.ops.windows import ConvWeightGradient

_MOST_SUMS = 9


def _is_depthwise(site: Site) -> bool:
    is_own = site.output.shape[-2] == 1 and site.output.shape[-1] == site.operator.groups > 1
    return bool(is_own and site.operator.apart and is_native(site.output.dtype))


@lowers(ConvWeightGradient, when=_is_depthwise)
def depthwise_gradient(lowering: Lowering, site: Site) -> None:
    """Vectors run along the channels. Each line of pixels is summed apart, so that no chain grows long."""
    (x, gradient), window = map(lowering.rows, site.inputs), site.operator.window
    output, (images, *outer, width, channels) = lowering.result(site.output), gradient.shape
    looped = next(at for at in range(len(window.taps) + 1) if math.prod(window.taps[at:]) <= _MOST_SUMS)
    with lowering.kernel("depthwise gradient", site.multiply_adds) as kernel:
        code, vectors = kernel.code, kernel.vectors_for(output.dtype, channels)
        read, given, written = map(kernel.tensor, (x, gradient, output))
        zero = vectors.constant(0, output.dtype)
        for image, *first_taps in kernel.tasks((images, *window.taps[:looped]), site.multiply_adds // vectors.lanes):
            taps = [(*first_taps, *rest) for rest in itertools.product(*map(range, window.taps[looped:]))]
            for channel, mask in vectors.strips(kernel.index(channels)):
                for tap in taps:
                    vectors.store(written.at(image, *tap, 0, channel), zero, mask)
            for line in code.loops(kernel.indices(outer)):
                for channel, mask in vectors.strips(kernel.index(channels)):
                    sums = [Variable(zero) for _ in taps]
                    for column in code.loop(0, kernel.index(width)):
                        factor = vectors.load(given.at(image, *line, column, channel), mask)
                        for tap, total in zip(taps, sums, strict=True):
                            axes = zip((*line, column), window.strides, tap, window.dilations, strict=True)
                            pixel = read.at(image, *(at * stride + own * gap for at, stride, own, gap in axes), channel)
                            total.set(vectors.load(pixel, mask).multiply_add(factor, total.get()))
                    for tap, total in zip(taps, sums, strict=True):
                        place = written.at(image, *tap, 0, channel)
                        vectors.store(place, vectors.load(place, mask) + total.get(), mask)


@lowers(ConvWeightGradient, when=lambda site: is_native(site.output.dtype) and not _is_depthwise(site), epilogue=True)
def weight_gradient(lowering: Lowering, site: Site) -> None:
    x, gradient = lowering.rows(site.inputs[0]), lowering.dense(site.inputs[1])
    window, groups, (parts, *_, depth, channels) = site.operator.window, site.operator.groups, site.output.shape
    (image_stride, *strides, _), summed = x.strides, gradient.shape[site.operator.apart : -1]
    tap_strides = [stride * gap for stride, gap in zip(strides, window.dilations, strict=True)]
    pixel_strides = [image_stride, *(stride * step for stride, step in zip(strides, window.strides, strict=True))]
    left = x.restrided(
        (groups, parts, *window.taps, depth, *summed),
        (depth, image_stride, *tap_strides, 1, *pixel_strides[site.operator.apart :]),
    )
    rank, columns = site.output.rank, channels // groups
    order = [rank - 1, *range(rank - 1), rank]
    epilogue = Epilogue.of(lowering, site).map(lambda view: view.split(-1, groups, columns).transposed(order))
    matrices = lowering.reshaped(gradient, (parts, *(1,) * len(window.taps), symbols.product(summed), groups, columns))
    write_product(lowering, "weight gradient", left, matrices.transposed(order), epilogue, site.output.dtype, None)
