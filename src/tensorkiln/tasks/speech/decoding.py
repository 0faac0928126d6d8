"""Chooses a window's tokens, by the rules that Whisper was trained with."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir.types import Array
from tensorkiln.system.deadlines import Deadline, check_deadline
from tensorkiln.tasks.speech.description import Description
from tensorkiln.tasks.speech.languages import code_of
from tensorkiln.tasks.speech.session import Session
from tensorkiln.tasks.text.text import Vocabulary, check_unicode

TASKS = ("transcribe", "translate")
_PROMPT_CHARACTERS = 64  # for each token that is kept: more is not tokenised


@dataclass(frozen=True)
class Attempt:
    tokens: list[int]
    """With the timestamps, and without the end."""
    is_complete: bool
    """Otherwise it has filled the context."""
    logprob: float
    """The mean of its tokens'."""
    temperature: float
    is_cut: bool = False
    """It has been shortened, as it repeated itself at every temperature."""


class Impression(NamedTuple):
    """What the model makes of a window before it writes."""

    no_speech: float
    language: str
    certainty: float | None
    """The chance of that language, if there is a choice."""


class Rules:
    def __init__(self, description: Description, logit_count: int) -> None:
        self._description, self._vocabulary = description, Vocabulary(description, sys.maxsize)
        names = ("endoftext", "startoftranscript", "startofprev", "notimestamps", *TASKS)
        self.end, self.start, self._previous, self._untimed, *tasks = map(self._token, names)
        self.first_time, self._tasks = self._untimed + 1, dict(zip(TASKS, tasks, strict=True))
        self._no_speech = self._untimed - 1
        tokens = range(self.start + 1, min(tasks)) if description.is_multilingual else ()
        self.languages = {code_of(self._vocabulary.decode_all([token])): token for token in tokens}
        if not self.end < self.start < min(tasks) < self.first_time < logit_count:
            raise ModelError("the tokenizer's special tokens are not in Whisper's order, or are not the model's")
        self._suppressed, self._suppressed_first = (
            np.array([token for token in listed if 0 <= token < logit_count], int)
            for listed in (description.suppressed, description.suppressed_first)
        )

    def _token(self, name: str) -> int:
        if (token := self._vocabulary.token_named(f"<|{name}|>")) is None:
            raise ModelError(f"the tokenizer is not Whisper's: it lacks <|{name}|>")
        return token

    def _named(self, setting: str | int | None) -> str | None:
        return self._vocabulary.decode_all([setting]).strip("<|>") if isinstance(setting, int) else setting

    def choose_language(self, given: object) -> str | None:
        """None if it is to be found."""
        known = list(self.languages) or ["en"]
        if (language := self._named(self._description.language) if given is None else given) in (None, "auto"):
            return None if self.languages else "en"
        if not isinstance(language, str) or code_of(language) not in known:
            raise InputError(f"the language {language!r} is not one of the model's: {', '.join(sorted(known))}")
        return code_of(language)

    def choose_task(self, given: object) -> str:
        if given not in (None, *TASKS):
            raise InputError(f"task={given!r}: it must be 'transcribe' or 'translate'")
        if given == "translate" and not self.languages:
            raise InputError("the model knows only English, so it cannot translate")
        return str(given or ("translate" if self._named(self._description.task) == "translate" else "transcribe"))

    def encode_prompt(self, prompt: object) -> list[int]:
        """Its end, in at most half of the context. The name of a special token stays text."""
        if not isinstance(prompt, str | None):
            raise InputError(f"the prompt is of the type {type(prompt).__name__}, not a str")
        if not (text := (prompt or "").strip()):
            return []
        check_unicode(text, "the prompt")
        room = self._description.context // 2 - 1
        parts = f" {text[-room * _PROMPT_CHARACTERS :]}".replace("<|", "<\0|").split("\0")
        return [self._previous, *[token for part in parts for token in self._vocabulary.encode_part(part)][-room:]]

    def text(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode_all([token for token in tokens if token < self.end])

    def judge(self, session: Session, deadline: Deadline | None) -> Impression:
        logits = _checked(session.logits([self.start], 0, deadline))
        no_speech, among = math.exp(logits[self._no_speech] - _log_total(logits)), logits[list(self.languages.values())]
        if not self.languages:
            return Impression(no_speech, "en", None)
        return Impression(no_speech, list(self.languages)[among.argmax()], math.exp(among.max() - _log_total(among)))

    def preamble(self, prompt: Sequence[int], language: str, task: str, *, is_timed: bool) -> list[int]:
        choices = [self.languages[language], self._tasks[task]] if self.languages else []
        return [*prompt, self.start, *choices, *([] if is_timed else [self._untimed])]

    def decode(
        self, session: Session, preamble: Sequence[int], temperature: float, deadline: Deadline | None
    ) -> Attempt:
        """A sample depends on nothing but the sound and the settings."""
        tokens, total, latest = list[int](), 0.0, None
        random = np.random.default_rng(round(100 * temperature)) if temperature else None
        logits = session.logits(preamble, 0, deadline)
        while True:
            logits[self._suppressed], logits[self.end + 1 : self.first_time] = -np.inf, -np.inf
            if not tokens:
                logits[self._suppressed_first] = -np.inf
            if preamble[-1] == self._untimed:
                logits[self.first_time :] = -np.inf
            else:
                self._keep_times_in_order(logits, tokens, latest)
            token = int((logits / temperature + random.gumbel(size=len(logits)) if random else logits).argmax())
            total += float(logits[token]) - _log_total(_checked(logits))
            if token != self.end:
                tokens.append(token)
            if token == self.end or len(preamble) + len(tokens) >= self._description.context:
                return Attempt(tokens, token == self.end, total / (len(tokens) + 1), temperature)
            latest = token if token >= self.first_time else latest
            check_deadline(deadline)
            logits = session.logits([token], len(preamble) + len(tokens) - 1, deadline)

    def _keep_times_in_order(self, logits: Array, tokens: Sequence[int], latest: int | None) -> None:
        """Text stands between two timestamps, and comes next only if one token of it is likelier than all of them."""
        words, times = logits[: self.first_time], logits[self.first_time :]
        if latest is None:
            words[:] = -np.inf
            if self._description.latest_start is not None:
                times[self._description.latest_start + 1 :] = -np.inf
            return
        is_time = tokens[-1] >= self.first_time
        is_closing = is_time and len(tokens) > 1 and tokens[-2] < self.first_time
        times[: None if is_time and not is_closing else latest - self.first_time + (not is_closing)] = -np.inf
        if is_closing:
            words[: self.end] = -np.inf
        if _log_total(times) > words.max():
            words[:] = -np.inf


def _checked(logits: Array) -> Array:
    if not np.isfinite(logits.max()):
        raise ModelError("the model's logits are not finite: its weights are damaged")
    return logits


def _log_total(logits: Array) -> float:
    peak = float(logits.max())
    return peak + float(np.log(np.exp(logits - peak).sum())) if np.isfinite(peak) else peak
