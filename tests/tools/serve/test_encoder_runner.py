"""How the texts of concurrent requests share passes."""

import asyncio
import math
import threading
from contextlib import closing

import numpy as np
import pytest
from support.encoders import write_embedder

import tensorkiln
from tensorkiln.errors import InputError
from tensorkiln.tools.serve.encoder_runner import EncoderRunner
from tensorkiln.tools.serve.metrics import Metrics

LONG = "x " * 100


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tensorkiln.load_embedder(write_embedder(tmp_path_factory.mktemp("embedder")), backend="reference")


@pytest.fixture
def together(embedder, monkeypatch):
    """Sends the other requests during the first pass of the first. Gives the outcomes, and each pass's lengths."""
    run, passes, has_begun, may_end = embedder.passes.run, [], threading.Event(), threading.Event()

    def held(texts, deadline=None):
        if deadline:
            passes.append([len(text.tokens) for text in texts])
            has_begun.set()
            assert may_end.wait(60)
        if any(len(text.tokens) == 13 for text in texts):
            raise InputError("an unlucky length")
        return run(texts, deadline)

    async def send(runner, first, others, cancels):
        tasks = [asyncio.create_task(runner.run(first, "", None))]
        assert await asyncio.to_thread(has_begun.wait, 60)
        tasks += [asyncio.create_task(runner.run(texts, "", None)) for texts in others]
        await asyncio.sleep(0)
        for number in cancels:
            tasks[number].cancel()
        may_end.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    def outcomes(first, *others, most_requests=32, cancels=()):
        with closing(EncoderRunner("tiny", embedder, Metrics(), most_requests, math.inf)) as runner:
            return asyncio.run(send(runner, first, others, cancels)), passes

    monkeypatch.setattr(embedder.passes, "run", held)
    return outcomes


@pytest.mark.parametrize(("most", "expected"), [(32, [[3], [4, 6, 7, 5]]), (1, [[3], [4, 5], [6], [7]])])
def test_requests_that_come_during_a_pass_share_the_next(together, embedder, most, expected):
    requests = ["a"], ["bb", "ccc"], ["dddd"], ["eeeee"]
    outcomes, passes = together(*requests, most_requests=most)
    assert [sorted(each) for each in passes] == [sorted(each) for each in expected]
    for texts, outcome in zip(requests, outcomes, strict=True):
        np.testing.assert_allclose(outcome.rows, embedder.embed(texts), atol=1e-6)
        assert outcome.tokens == sum(len(text) + 2 for text in texts)


def test_a_small_request_does_not_wait_for_a_large_one(together, embedder):
    texts = [f"{number} {LONG}" for number in range(70)]
    (large, _), passes = together(texts, ["a"])
    assert passes[1][0] == 3 and len(passes) == 9
    assert large.are_cut == [True] * 70
    with pytest.warns(UserWarning, match="70 of 70"):
        np.testing.assert_allclose(large.rows, embedder.embed(texts), atol=1e-6)


def test_a_bad_text_fails_only_its_request(together, embedder):
    (_, unread, failed, good), _ = together(["a"], [*"b" * 64, "\ud800"], ["c" * 11], ["dd"])
    assert "text 64 is not valid Unicode" in str(unread) and "unlucky" in str(failed)
    np.testing.assert_allclose(good.rows, embedder.embed(["dd"]), atol=1e-6)


def test_cancelled_requests_run_no_further(together):
    outcomes, passes = together([LONG] * 100, ["bb"], ["ccc"], cancels=(0, 1))
    assert passes[1:] == [[5]] and outcomes[2].tokens == 5
