"""A checkpoint's matrices in 8 and 4 bits."""

import numpy as np
import pytest
from support.checkpoints import write_checkpoint

from tensorkiln import ModelError, load_language_model
from tensorkiln.ops.ggml import LAYOUTS
from tensorkiln.tasks.text.rounding import encode_rows

MATRIX = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)


def rounded(matrix, format, importance=None):
    return LAYOUTS[format].decode(encode_rows(matrix, format, importance))[:, : matrix.shape[1]]


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_searched_levels_beat_even_ones():
    blocks = MATRIX.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.rint(blocks / scales), -8, 7) * scales
    assert relative_error(rounded(MATRIX, "kiln4"), MATRIX) < 0.9 * relative_error(plain, blocks)
    assert relative_error(rounded(MATRIX, "q8_0"), MATRIX) < 0.006


def test_important_columns_are_kept_better():
    weighted, plain = (
        rounded(MATRIX, "kiln4", each)[:, ::16] for each in (1 + 99.0 * (np.arange(256) % 16 == 0), None)
    )
    assert relative_error(weighted, MATRIX[:, ::16]) < 0.5 * relative_error(plain, MATRIX[:, ::16])


@pytest.mark.parametrize("format", ["kiln4", "q8_0"])
@pytest.mark.parametrize("value", [0.0, 0.01, -3.0, 6e4])
def test_a_constant_block_keeps_its_value(format, value):
    np.testing.assert_allclose(rounded(np.full((2, 40), value, np.float32), format), value, rtol=2**-7)


@pytest.mark.parametrize(("weights", "width", "most"), [("int8", 64, 0.03), ("int4", 72, 0.3)])
def test_logits_stay_near_those_of_the_floats(weights, width, most, tmp_path):
    tiny = write_checkpoint(tmp_path, model_type="qwen2", hidden_size=width, head_dim=16, tie_word_embeddings=True)
    tokens = list(range(40, 80))
    reply = load_language_model(tmp_path, weights).generate(tokens, raw=True, prompt_logprobs=True, max_tokens=0)
    logits = tiny.logits(tokens)[:-1]
    want = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(39), tokens[1:]]
    assert not "".join(reply)
    assert relative_error([each.logprob - want.mean() for each in reply.prompt_logprobs], want - want.mean()) < most


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_a_weight_that_no_scale_reaches_is_named(value, tmp_path):
    tiny = write_checkpoint(tmp_path)
    tiny.tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = value
    tiny.write_weights()
    with pytest.raises(ModelError, match=r"up_proj\.weight holds values that are not finite, or too large"):
        load_language_model(tmp_path, "int8", backend="reference")
