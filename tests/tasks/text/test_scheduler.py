"""Replies that share passes and a cache: none may tell, by a single bit, what else goes on."""

import itertools
import os
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import END, START, write_checkpoint

from tensorkiln import Error, load_language_model
from tensorkiln.ops.paged import PAGE
from tensorkiln.tasks.text.decoder import MOST_KEPT
from tensorkiln.tasks.text.paged_decoder import PagedDecoder

PAGE_BYTES = PAGE * 2 * 2 * 32 * 4
WINDOWS = {"model_type": "mistral", "sliding_window": 40}
KINDS = {
    "bfloat16": (ml_dtypes.bfloat16, "f32", {}),
    "int8": (ml_dtypes.bfloat16, "int8", {}),
    "float32 with a window": (np.float32, "f32", WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]}),
}
SEEDS = range(2)


def letters(seed, count):
    return random.Random(seed).choices(range(ord("a"), ord("z")), k=count)


def start(model, prompt, **options):
    return model.generate(prompt, **{"raw": True, "max_tokens": 20, "top_logprobs": 2} | options)


def outcome(reply):
    "".join(reply)
    return reply.tokens, reply.logprobs


def afresh(model):
    model._scheduler._mend()
    return model


def alone(model, prompt, **options):
    return outcome(start(afresh(model), prompt, speculate=False, **options))


def check_pages(model):
    model.advance()
    decoder = model._scheduler.decoder
    assert not decoder._open and not model._scheduler._jobs
    for place, pool in enumerate(decoder._pools):
        held = Counter(page for sequence in decoder._kept for page in sequence.pages[place])
        assert pool.users == [held[page] for page in range(len(pool.users))]
        assert sorted(pool._free) == [page for page, count in enumerate(pool.users) if not count]


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens of each sequence, in each pass."""
    seen, run = [], PagedDecoder.run

    def noted(self, feeds, deadline):
        seen.append([len(feed.tokens) for feed in feeds])
        return run(self, feeds, deadline)

    monkeypatch.setattr(PagedDecoder, "run", noted)
    return seen


@pytest.fixture(scope="module", params=KINDS)
def cramped(request, tmp_path_factory):
    dtype, weights, changes = KINDS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("cramped"), dtype, **changes).folder
    return load_language_model(folder, weights, kv_cache_bytes=7 * PAGE_BYTES // (2 if weights == "int8" else 1))


def random_requests(rng, count):
    requests = []
    for seed in range(count):
        prompt = letters(rng.randrange(3), rng.choice([1, 63, 64, 65, 130, 300])) + letters(
            seed, rng.choice([0, 2, 20])
        )
        options = {"max_tokens": rng.choice([1, 20, 100]), "temperature": rng.choice([0, 0.3]), "seed": seed}
        requests.append((prompt, options | {"whole_messages": rng.random() < 0.2}))
    return requests


@pytest.mark.parametrize("seed", SEEDS)
def test_a_reply_has_the_same_bits_in_any_company(cramped, seed):
    """They come, lag and are dropped at random, in a cache too small for them."""
    requests = random_requests(rng := random.Random(seed), 30)
    waiting, active = [(prompt, options, alone(cramped, prompt, **options)) for prompt, options in requests], []
    while waiting or active:
        if waiting and (not active or rng.random() < 0.3):
            prompt, options, want = waiting.pop()
            active.append((start(cramped, prompt, **options), want))
        reply, (tokens, logprobs) = chosen = rng.choice(active)
        list(itertools.islice(reply.steps(), rng.choice([1, 5, 30])))
        count = None if reply.finish_reason else len(reply.tokens)
        assert (reply.tokens, reply.logprobs) == (tokens[:count], logprobs[:count])
        if reply.finish_reason or rng.random() < 0.05:
            active.remove(chosen)
        del reply, chosen
    check_pages(cramped)


@pytest.mark.parametrize("seed", SEEDS)
def test_and_on_any_threads(cramped, seed):
    requests = random_requests(random.Random(-1 - seed), 16)
    want = [alone(cramped, prompt, **options) for prompt, options in requests]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: outcome(start(cramped, request[0], **request[1])), requests)) == want
    check_pages(cramped)


def test_and_when_it_is_read_as_a_prompt(cramped):
    tokens, logprobs = alone(cramped, prompt := letters(0, 100), max_tokens=100)
    scored = start(cramped, prompt + tokens, max_tokens=0, prompt_logprobs=True)
    assert outcome(scored) == ([], [])
    assert scored.prompt_logprobs[len(prompt) - 1 :][: len(logprobs)] == logprobs


def test_choices_share_their_prompt_and_every_pass(cramped, passes):
    replies = start(afresh(cramped), prompt := letters(0, PAGE - 4), n=3, max_tokens=50, temperature=0.5, seed=3)
    got = list(map(outcome, replies))
    assert len(passes) <= 51 and sum(map(sum, passes)) < len(prompt) + 3 * 60
    assert got[0] == alone(cramped, prompt, max_tokens=50, temperature=0.5, seed=3)
    assert len({tuple(tokens) for tokens, _ in got}) == 3


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_speculation_saves_passes_and_changes_nothing(model, passes, temperature):
    options = {"max_tokens": 200, "temperature": temperature, "seed": 0, "logit_bias": {97: 100, 98: 97}}
    options["frequency_penalty"] = 0.002
    want = alone(model, "aaab" * 5, **options)
    assert len(passes) == 200
    assert outcome(start(afresh(model), "aaab" * 5, **options)) == want
    assert len(passes) < 200 + 150


def test_a_window_evicts_and_a_conversation_goes_on(tmp_path):
    tiny = write_checkpoint(tmp_path, **WINDOWS)
    model = load_language_model(tmp_path)
    reply = start(model, prompt := letters(0, 10), max_tokens=600, logit_bias={END: -100})
    tokens, logprobs = outcome(reply)
    [pool] = model._scheduler.decoder._pools
    assert len(pool.users) <= 2 + 3 + 3  # the prompt's end, the window, and those not yet used
    assert sum(map(bool, pool.users)) <= 4
    logits = tiny.logits(prompt + tokens[:-1], windows={0: 40, 1: 40})[-1]
    np.testing.assert_allclose(logprobs[-1].logprob, logits[tokens[-1]] - np.log(np.exp(logits).sum()), atol=5e-5)
    for kept, cached in ((600, 609), (0, 10), (300, 10)):
        follower = start(model, prompt + tokens[:kept] + [0], max_tokens=1)
        assert outcome(follower) and follower.cached_tokens == cached


def test_a_long_prompt_neither_stalls_others_nor_starves(model, passes):
    under_way, long = start(afresh(model), "go", max_tokens=100), start(model, letters(0, 600), max_tokens=1)
    next(under_way)
    for seed in range(600 // 16 + 1):
        short = start(model, letters(seed + 1, 64), max_tokens=1)
        list(long.steps(waits=False))
        outcome(short), next(under_way)
    assert long.finish_reason
    assert all(1 in counts and sum(counts) <= 1 + 64 + 16 for counts in passes[1:])


@pytest.mark.parametrize("whole_messages", [False, True])
def test_conversations_keep_their_prefixes(model, whole_messages):
    chats, computed = [[] for _ in range(4)], [0] * 4
    afresh(model)
    for turn in range(12):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number} {turn}"})
            reply = model.generate(chat, max_tokens=5, whole_messages=whole_messages)
            outcome(reply)
            assert reply.cached_tokens >= computed[number]
            chat.append(reply.message)
            computed[number] = reply.prompt_tokens + 4
        if turn == 5:
            list(map(outcome, start(model, "crowd", n=2 * MOST_KEPT, max_tokens=3, temperature=1)))
    assert len(model._scheduler.decoder._kept) == 5


OPENING, SECRET = [START, *b"s:be brief", END, START], [*b"u:" + bytes(letters(0, 150)), END, START, *b"a:"]


@pytest.mark.parametrize("victim", ["finished", "replying", "reading", "later"])
def test_a_guess_at_a_part_of_a_message_fares_as_a_wrong_one(model, passes, victim):
    def observed(guess):
        def ask(prompt, **options):
            return start(model, OPENING + prompt, whole_messages=True, speculate=False, **options)

        afresh(model)
        if victim == "later":
            outcome(ask(guess, max_tokens=1))
        passes.clear()
        secret = ask(SECRET, max_tokens=100, logit_bias={END: -100})
        list(
            secret.steps(waits=False)
            if victim == "reading"
            else itertools.islice(secret.steps(), 3 if victim == "replying" else None)
        )
        replies = ask(guess, max_tokens=1, n=2)
        list(map(outcome, replies))
        return [reply.cached_tokens for reply in replies], passes.copy()

    assert observed(SECRET[:140]) == observed(letters(1, 140)) == observed([*SECRET[:139], 0])


def interrupted(action, lines):
    """Whether Ctrl-C came, after so many lines of the package."""
    count = itertools.count()

    def trace(frame, event, argument):
        is_unlocking = frame.f_code.co_name == "advance"  # a signal is not handled between a block and its exit
        if event == "line" and not is_unlocking and next(count) == lines:
            raise KeyboardInterrupt
        return (
            trace
            if f"tasks{os.sep}text" in frame.f_code.co_filename and "test_" not in frame.f_code.co_filename
            else None
        )

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_at_any_line_falsifies_no_reply(model):
    options = {"max_tokens": 3, "temperature": 1, "seed": 0}
    want, failures = [alone(model, text, **options) for text in ("left", "right")], 0
    for lines in itertools.count(0, 7):
        replies = [start(model, text, **options) for text in ("left", "right")]
        for reply in replies:
            list(reply.steps(waits=False))
        if not interrupted(lambda: [model.advance() for _ in range(3)], lines):
            break
        for reply, wanted in zip(replies, want, strict=True):
            try:
                assert outcome(reply) == wanted
            except Error as error:
                failures += 1
                assert "interrupted" in str(error)
        check_pages(model)
    assert 0 < failures < lines / 7


def test_ctrl_c_in_the_network_keeps_the_cache(model, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    want = alone(model, "kept")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PagedDecoder, "run", interrupt)
        next(start(model, "other"))
    assert (outcome(again := start(model, "kept")), again.cached_tokens) == (want, 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_in_a_pass", [False, True])
def test_a_forked_child_has_a_cache_of_its_own(model, is_in_a_pass):
    want, other = alone(model, "parent"), alone(model, "child")
    next(reply := start(afresh(model), "parent"))
    with model._scheduler._passing:
        model._scheduler._is_torn = is_in_a_pass
        if not (child := os.fork()):
            try:
                os._exit(outcome(reply) != want or outcome(start(afresh(model), "child")) != other)
            finally:
                os._exit(2)
        model._scheduler._is_torn = False
    assert (os.waitpid(child, 0)[1], outcome(reply)) == (0, want)
