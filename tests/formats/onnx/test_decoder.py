"""The operators of ONNX Runtime's exports of language models."""

import ml_dtypes
import numpy as np
import pytest
from support.exports import Example, tools_for
from support.onnx_models import (
    BACKENDS,
    assert_like_onnxruntime,
    assert_same,
    assert_saved_gives,
    assert_saved_like_onnxruntime,
    single_node,
)
from support.peers import run_onnxruntime

import tensorkiln
from tensorkiln.cli import main

DOMAIN = "com.microsoft"
HEADS, GROUPS, DEPTH = 4, 2, 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def angles(pairs):
    turns = normal(40, pairs)
    return np.cos(turns), np.sin(turns)


@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 32), [[4, 5, 9], [0, 1, 2]], 8, {}),
        ((2, 3, 32), [7], 8, {"interleaved": 1}),
        ((2, 2, 3, 16), [[4, 5, 9], [0, 1, 2]], 8, {}),
        ((1, 3, 32), [[1, 2, 3]], 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, positions, pairs, attributes):
    inputs = normal(*shape), np.int64(positions), *angles(pairs)
    assert_like_onnxruntime(*single_node("RotaryEmbedding", *inputs, fed=2, domain=DOMAIN, **attributes))


def grouped_attention(count, pasts, *, packed=False, extras=(), spare=0, outputs=3, **attributes):
    """A sequence for each of `pasts`, its length before this step."""
    batch, total = len(pasts), max(pasts) + count
    tensors = [normal(batch, count, heads * DEPTH, seed=n) for n, heads in enumerate((HEADS, GROUPS, GROUPS))]
    tensors = [np.concatenate(tensors, -1), None, None] if packed else tensors
    caches = [normal(batch, GROUPS, max(pasts) + spare, DEPTH, seed=n) if any(pasts) else None for n in range(2)]
    for cache in caches if any(pasts) else ():
        for sequence, past in zip(cache, pasts, strict=True):
            sequence[:, past:] = 0  # what ONNX Runtime leaves there
    inputs = *tensors, *caches, np.int32(pasts) + count - 1, np.int32(total), *extras
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS}
    return single_node("GroupQueryAttention", *inputs, fed=7, outputs=outputs, domain=DOMAIN, **attributes)


@pytest.mark.parametrize(("count", "pasts"), [(5, [0]), (1, [6]), (4, [3]), (1, [6, 2]), (3, [0, 0])])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"packed": True, "do_rotary": 1, "extras": angles(8)},
        {"do_rotary": 1, "rotary_interleaved": 1, "extras": angles(8), "scale": 0.1},
        {"local_window_size": 2},
        {"softcap": 1.5, "smooth_softmax": 1},
        {"extras": (None, None, None, None, normal(HEADS))},
    ],
    ids=["plain", "packed", "interleaved", "window", "soft", "sink"],
)
def test_group_query_attention(count, pasts, attributes):
    assert_like_onnxruntime(*grouped_attention(count, pasts, **attributes))


@pytest.mark.parametrize(("count", "spare"), [(1, 1), (3, 3), (2, 6)])
def test_a_sliding_cache_that_has_room(count, spare):
    model, feeds = grouped_attention(count, [4], spare=spare, local_window_size=2, sliding_window_cache=1)
    got, want = list(tensorkiln.load(model).run(feeds).values()), run_onnxruntime(model, feeds)
    assert_same(got[0], want[0])
    for ours, theirs in zip(got[1:], want[1:], strict=True):  # rows beyond the sequence are not specified
        assert_same(ours[:, :, : 4 + count], theirs[:, :, : 4 + count])


@pytest.mark.parametrize(("count", "pasts"), [(3, [2]), (1, [4, 2])])
@pytest.mark.parametrize("attributes", [{"causal": 0}, {"qk_output": 1, "outputs": 4}, {"qk_output": 2, "outputs": 4}])
def test_attention_in_both_directions_and_its_scores(count, pasts, attributes):
    assert_saved_like_onnxruntime(*grouped_attention(count, pasts, **attributes))


def test_norms_of_queries_and_keys_come_before_the_rotation():
    weights, (plain, feeds) = normal(2, DEPTH), grouped_attention(3, [2], do_rotary=1, extras=angles(8))
    normed = {}
    for name, weight in zip(("input0", "input1"), weights, strict=True):
        heads = feeds[name].reshape(1, 3, -1, DEPTH)
        normed[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.25) * weight).reshape(1, 3, -1)
    model, _ = grouped_attention(3, [2], do_rotary=1, qk_norm_epsilon=0.25, extras=(*angles(8), *[None] * 5, *weights))
    assert_saved_gives(model, feeds, run_onnxruntime(plain, feeds | normed))


@pytest.mark.parametrize(("count", "pasts", "resident"), [(1, [5], [3]), (7, [9], [4]), (1, [12, 2], [4, 3])])
def test_a_sliding_cache_that_evicts(count, pasts, resident):
    total = max(pasts) + count
    extras = *angles(8), None, normal(len(pasts), HEADS, count, total)
    options = {"local_window_size": 3, "sliding_window_cache": 1, "do_rotary": 1, "extras": extras}
    model, feeds = grouped_attention(count, pasts, spare=5 - max(pasts), **options)
    got = list(tensorkiln.load(model, backend=BACKENDS[count > 1]).run(feeds).values())
    want = run_onnxruntime(model, feeds)
    assert_same(got[0], want[0])
    for ours, theirs in zip(got[1:], want[1:], strict=True):
        assert ours.shape == theirs.shape
        for row, length in enumerate(resident):
            assert_same(ours[row, :, :length], theirs[row, :, :length])


def test_group_query_attention_with_positions_and_a_bias():
    extras = *angles(8), np.int64([[9]]), normal(1, HEADS, 1, 5)
    assert_like_onnxruntime(*grouped_attention(1, [4], do_rotary=1, extras=extras))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pasts", [[4], [4, 2]])
@pytest.mark.parametrize("last", [-2, 5])
def test_a_length_beyond_the_cache_is_an_error(backend, pasts, last):
    model, feeds = grouped_attention(1, pasts)
    feeds["input5"][0] = last
    with pytest.raises(tensorkiln.InputError, match="not within the past and the total of 5"):
        tensorkiln.load(model, backend=backend).run(feeds)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)])
def test_gather_block_quantized(dtype, bits, has_zeros):
    per_byte = 8 // bits if dtype == np.uint8 else 1
    data, zeros = (codes(7, -(-width // per_byte)).astype(dtype) for width in (96, 3))
    inputs = data, np.int64([[6, 0, -1]]), normal(7, 3), zeros if has_zeros else None
    attributes = {"block_size": 32} | ({"bits": bits} if dtype == np.uint8 else {})
    model, feeds = single_node("GatherBlockQuantized", *inputs, fed=0, domain=DOMAIN, **attributes)
    assert_like_onnxruntime(model, feeds)


def rounding_product(bits, rows):
    inputs = normal(rows, 96), codes(40, 3, 4 * bits), normal(40, 3)
    attributes = {"K": 96, "N": 40, "bits": bits, "block_size": 32, "accuracy_level": 4}
    return single_node("MatMulNBits", *inputs, domain=DOMAIN, open_axes=[0], **attributes)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 9])
def test_the_lowest_accuracy_level_rounds_as_onnxruntime_does(bits, rows):
    model, feeds = rounding_product(bits, rows)
    assert_same(*tensorkiln.load(model).run(feeds).values(), *run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", ["neon", "neon-dot"])
@pytest.mark.parametrize("bits", [4, 8])
def test_block_products_on_arm(tmp_path, target, bits):
    tools_for(target)
    model, feeds = rounding_product(bits, 9)
    (tmp_path / "model.onnx").write_bytes(model)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), "--target", target])
    example, reference = Example(tmp_path / "out", "model", target), tensorkiln.load(model, backend="reference")
    for x in (feeds["input0"], feeds["input0"][:1]):
        assert_same(*example.run([x]), *reference.run({"input0": x}).values())
