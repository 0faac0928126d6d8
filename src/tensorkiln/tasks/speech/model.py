"""A loaded transcriber."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.backends import Backend
from tensorkiln.errors import InputError
from tensorkiln.system.deadlines import Deadline
from tensorkiln.system.pages import release_compiler_memory
from tensorkiln.tasks.opened import Opened
from tensorkiln.tasks.speech import ports
from tensorkiln.tasks.speech.decoding import Rules
from tensorkiln.tasks.speech.description import Description
from tensorkiln.tasks.speech.session import Session, compile_halves, fixed_shape
from tensorkiln.tasks.speech.streams import Sound, stream_sound
from tensorkiln.tasks.speech.transcription import Request, Transcript, Transcription


class Transcriber:
    """`tensorkiln.load_transcriber` makes one. It is for any number of threads."""

    def __init__(self, opened: Opened[Description], backend: Backend) -> None:
        self._opened, self._halves = opened, compile_halves(opened, backend)
        self._rules = Rules(opened.description, fixed_shape(self._halves[1].outputs[0])[-1])
        self._window = fixed_shape(self._halves[0].inputs[0])[-1] // ports.TICK
        self._idle: list[Session] = []
        self.languages: tuple[str, ...] = tuple(self._rules.languages) or ("en",)
        release_compiler_memory()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .kiln file, with the tokenizer and the weights as they are held."""
        self._opened.save(path)

    def transcribe(
        self,
        sound: Sound,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: bool = True,
        temperature: float = 0.0,
    ) -> Transcript:
        """The text, the language and the timed segments of a sound of any length.

        Args:
            sound: a file's path or bytes, an open file, or an array of [samples] or [samples, channels].
            sample_rate: an array's. The two may also come as a pair, as `soundfile.read` gives them.
            language: such as "fr" or "French". By default it is found in the first speech.
            task: "transcribe", or "translate" into English.
            prompt: names, spellings or a style to follow, as if it had been said just before.
            timestamps: without them a segment is a whole window, of up to 30 seconds.
            temperature: 0 takes the likeliest tokens. A window that repeats itself is tried again at higher ones.
        """
        request = self.request(language, task, prompt, timestamps, temperature)
        return self.start(sound, sample_rate, request).finish()

    def stream(
        self,
        sound: Sound,
        sample_rate: int | None = None,
        *,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: bool = True,
        temperature: float = 0.0,
    ) -> Transcription:
        """As `transcribe`, one segment after another."""
        return self.start(sound, sample_rate, self.request(language, task, prompt, timestamps, temperature))

    def request(
        self,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: bool = True,
        temperature: float = 0.0,
        deadline: Deadline | None = None,
    ) -> Request:
        """Checks the options. This and `start` are for the project's tools."""
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature <= 2:
            raise InputError(f"temperature is {temperature!r}: it must be from 0 to 2")
        choices = (
            self._rules.choose_language(language),
            self._rules.choose_task(task),
            self._rules.encode_prompt(prompt),
        )
        return Request(*choices, bool(timestamps), float(temperature), deadline)

    def start(self, sound: Sound, sample_rate: int | None, request: Request) -> Transcription:
        blocks = stream_sound(sound, sample_rate, ports.RATE)
        return Transcription(blocks, request, self._rules, self._window, self._session)

    @contextmanager
    def _session(self) -> Iterator[Session]:
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(*self._halves)
        try:
            yield session
        finally:
            self._idle[:] = [session]
