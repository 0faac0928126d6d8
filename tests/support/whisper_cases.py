"""A tiny Whisper for each shape and setting, and what it is asked."""

import functools
import json

import numpy as np

from support.paths import DATA
from support.whisper import END, LANGUAGES, babble
from tensorkiln.tasks.speech.languages import NAMES

SAMPLES, STORED = DATA / "whisper.json", slice(None, None, 23)
"""`scripts/write_task_samples.py` writes it, with these of the logits."""
SOUND = babble(2.5) + np.random.RandomState(0).normal(0, 0.002, 40_000).astype(np.float32)
PIECES = [END + 1], list(b"the quick brown fox jumps"), [END + 3]
"""Tokens that are given one piece after another."""
CASES = {
    "multilingual": {},
    "English only": {"is_multilingual": False, "tie_word_embeddings": False, "activation_function": "relu"},
    "turbo": {"languages": tuple(NAMES), "num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
    "two pages": {"max_target_positions": 80, "encoder_attention_heads": 4, "decoder_ffn_dim": 48},
}
"""The arguments of `write_whisper`."""
REQUESTS = {
    "timed": {},
    "untimed": {"timestamps": False},
    "prompted": {"prompt": "a cat"},
    "translated": {"language": LANGUAGES[-1], "task": "translate", "timestamps": False},
}


def requests(case):
    translates = CASES[case].get("is_multilingual", True)
    return {name: each for name, each in REQUESTS.items() if translates or "task" not in each}


@functools.cache
def sample(case):
    return json.loads(SAMPLES.read_text())[case]


def logits_of_pieces(session):
    starts = np.cumsum([0, *map(len, PIECES[:-1])]).tolist()
    return np.array([session.logits(piece, start, None).copy() for piece, start in zip(PIECES, starts, strict=True)])


def answers(model, case):
    """The language, the logits after each of `PIECES`, and the greedy tokens for each request."""
    rules, tokens = model._rules, {}
    with model._session() as session:
        session.listen(SOUND, None)
        logits, language = logits_of_pieces(session), rules.judge(session, None)[1]
        for name, options in requests(case).items():
            asked = model.request(**options)
            preamble = rules.preamble(asked.prompt, asked.language or language, asked.task, is_timed=asked.is_timed)
            tokens[name] = rules.decode(session, preamble, 0.0, None).tokens
    return {"language": language, "logits": logits, "tokens": tokens}


def assert_answers(model, case, want, stored=STORED):
    got = answers(model, case)
    np.testing.assert_allclose(got["logits"][:, stored], want["logits"], rtol=0, atol=1e-4)
    np.testing.assert_equal((got["language"], got["tokens"]), (want["language"], want["tokens"]))
