"""The memory of the key/value cache follows the text, and not the context."""

import numpy as np
import pytest
from support.checkpoints import write_checkpoint
from support.onnx_decoders import FUSED, expected, write_export

from tensorkiln import Error, InputError, load_language_model
from tensorkiln.ops.paged import PAGE
from tensorkiln.tasks.text import dense_decoder
from tensorkiln.tasks.text.decoder import Prompt
from tensorkiln.tasks.text.dense_decoder import DenseSequence

TOKENS = np.random.default_rng(0).integers(256, size=600).tolist()
TOKEN_BYTES = 2 * 2 * 32 * 4


def test_a_long_context_costs_nothing_until_it_is_used(tmp_path):
    tiny = write_checkpoint(tmp_path, max_position_embeddings=2**20)
    model = load_language_model(tiny.folder)
    assert "".join(model.generate("hi", max_tokens=3)) == tiny.answer(3, ("u", "hi"))
    [pool] = model._scheduler.decoder._pools
    starts, ends = zip(*map(np.lib.array_utils.byte_bounds, pool.arrays.values()), strict=True)
    assert max(ends) - min(starts) <= 256 * TOKEN_BYTES


def test_the_budget_bounds_the_context(tiny):
    budget = 3 * PAGE * TOKEN_BYTES
    assert load_language_model(tiny.folder, kv_cache_bytes=budget + 1, backend="reference").context == 3 * PAGE
    with pytest.raises(InputError, match=f"a context of 640 tokens needs {640 * TOKEN_BYTES}"):
        load_language_model(tiny.folder, kv_cache_bytes=budget, context=640, backend="reference")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    write_export(folder := tmp_path_factory.mktemp("export"), FUSED)
    return load_language_model(folder, kv_cache_bytes=640 * 2 * 16 * 4)


def new_sequence(export):
    return DenseSequence(Prompt(TOKENS, len(TOKENS), None, 0), export._model, 640)


def check(export, sequence, logits, length, capacity):
    np.testing.assert_allclose(logits, new_sequence(export).extend(TOKENS[:length]), atol=5e-5)
    assert {past.shape[2] for past in sequence._pasts} == {capacity}


def test_an_exports_cache_grows_and_shrinks_and_keeps_what_it_holds(export):
    sequence = new_sequence(export)
    check(export, sequence, sequence.extend(TOKENS[:254]), 254, 256)
    for length, capacity in ((255, 256), (256, 256), (257, 512), (258, 512)):
        check(export, sequence, sequence.step(TOKENS[length - 1]), length, capacity)
    check(export, sequence, sequence.extend(TOKENS[258:]), 600, 640)
    sequence.length = 20
    check(export, sequence, sequence.extend(TOKENS[20:30]), 30, 256)
    check(export, sequence, sequence.step(TOKENS[30]), 31, 256)


def test_an_exports_replies_take_turns_within_the_budget(export):
    texts = [letter * 300 for letter in "abc"]
    steps = zip(*(export.generate(text, max_tokens=20) for text in texts), strict=True)
    assert list(map("".join, zip(*steps, strict=True))) == [expected(text, 20) for text in texts]


def test_memory_that_runs_out_while_it_grows(export, monkeypatch):
    sequence, allocate, granted = new_sequence(export), dense_decoder.allocate_pages, iter([True, False])

    def scarce(size, **options):
        return allocate(size if next(granted) else 2**60, **options)

    sequence.extend(TOKENS[:255])
    sequence.step(TOKENS[255])
    with monkeypatch.context() as patch, pytest.raises(Error, match="no memory to remember 512 tokens"):
        patch.setattr(dense_decoder, "allocate_pages", scarce)
        sequence.step(TOKENS[256])
    check(export, sequence, sequence.step(TOKENS[256]), 257, 512)
