"""A transcriber, as OpenAI's transcriptions and translations."""

from __future__ import annotations

import asyncio
import io
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import soundfile  # type: ignore[import-untyped]
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensorkiln.errors import CancelledError, Error
from tensorkiln.system.deadlines import Deadline, check_deadline
from tensorkiln.tasks.speech.model import Transcriber
from tensorkiln.tasks.speech.transcription import Transcription
from tensorkiln.tools.serve.audio_messages import (
    Transcribe,
    Window,
    read_audio_request,
    transcript_of,
    write_transcript,
)
from tensorkiln.tools.serve.events import DONE, Events
from tensorkiln.tools.serve.metrics import Metrics
from tensorkiln.tools.serve.offloading import READER, WRITER
from tensorkiln.tools.serve.outcomes import outcome_of
from tensorkiln.tools.serve.responses import public_message, status_of
from tensorkiln.tools.serve.v1 import TRANSLATIONS, Call, Served

_BUFFERED_SECONDS, _SAMPLE_BYTES_A_SECOND, _TEXT_BYTES_A_SECOND = 40, 1 << 16, 512
_UNKNOWN_FRAMES = 2**63 - 1
_Result = TypeVar("_Result")


@dataclass
class _Turns:
    """One request's work on the model's thread, a piece at a time. Each piece queues anew, behind those of others."""

    thread: ThreadPoolExecutor
    timeout: float
    due: float = math.inf
    is_dropped: bool = False

    def is_over(self) -> bool:
        return self.is_dropped or time.monotonic() >= self.due

    async def run(self, work: Callable[[], _Result]) -> _Result:
        def timed() -> _Result:
            self.due = time.monotonic() + self.timeout
            try:
                return work()
            except CancelledError:
                check_deadline(Deadline(self.due))
                raise

        try:
            outcome = await asyncio.get_running_loop().run_in_executor(self.thread, outcome_of, timed)
        except asyncio.CancelledError:
            self.is_dropped = True
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class ServedTranscriber(Served[Transcribe]):
    kind = "transcriber"

    def __init__(self, name: str, model: Transcriber, metrics: Metrics, timeout: float, most_seconds: float) -> None:
        """`timeout` is in seconds, for each window."""
        self.name, self._model, self._timeout, self._most_seconds = name, model, timeout, most_seconds
        self._run_seconds, self._sound_seconds = metrics.run_seconds.labels(name), metrics.sound_seconds.labels(name)
        self._thread = ThreadPoolExecutor(1, "tensorkiln")

    @staticmethod
    def read(request: Request, body: bytearray) -> Transcribe:
        translates = request.scope["path"] == TRANSLATIONS
        return read_audio_request(request.headers.get("content-type", ""), body, translates=translates)

    async def answer(self, asked: Transcribe, call: Call) -> None:
        events = Events(call.send)
        try:
            await self._answer(asked, call, events)
        except (Error, HTTPException) as error:
            if not events.has_begun:
                raise
            if isinstance(error, HTTPException):
                await events.fail(error.status_code, error.detail)
            else:
                await events.fail(status_of(error), public_message(error))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _answer(self, asked: Transcribe, call: Call, events: Events) -> None:
        turns, size = _Turns(self._thread, self._timeout), len(asked.file)
        deadline = Deadline(is_cancelled=turns.is_over)
        request = self._model.request(asked.language, asked.task, asked.prompt, True, asked.temperature, deadline)
        transcription, stated = await READER.run(
            lambda: (self._model.start(asked.file, None, request), _stated_seconds(asked.file)), is_long=True
        )
        windows, held, asked.file = list[Window](), 0, b""
        while True:
            if (seconds := max(stated, transcription.seconds)) > self._most_seconds:
                raise HTTPException(413, f"the sound is longer than the limit of {self._most_seconds} seconds")
            samples = min(seconds, _BUFFERED_SECONDS) * _SAMPLE_BYTES_A_SECOND
            if (needed := size + int(samples + seconds * _TEXT_BYTES_A_SECOND)) > held:
                call.ticket.hold_request(held := needed)
            if transcription.is_over or (window := await turns.run(lambda: self._next_window(transcription))) is None:
                break
            if window.segments and asked.stream:
                text = transcription.text(window.segments)
                await events.send({"type": "transcript.text.delta", "delta": text if windows else text.lstrip()})
            windows += [window] if window.segments else []
        call.ticket.hold_answer(int(seconds * _TEXT_BYTES_A_SECOND), is_owed=True)  # after so much work
        is_long = len(windows) > 1
        if asked.stream:
            transcript = await WRITER.run(lambda: transcript_of(transcription, windows), is_long=is_long)
            await events.send({"type": "transcript.text.done", "text": transcript.text}, ending=DONE)
        else:
            response = await WRITER.run(lambda: write_transcript(asked, transcription, windows), is_long=is_long)
            call.ticket.hold_answer(response.size, is_owed=True)
            await call.respond(response)

    def _next_window(self, transcription: Transcription) -> Window | None:
        start, began = transcription.seconds, time.perf_counter()
        if (segments := next(transcription.windows, None)) is None:
            return None
        self._run_seconds.observe(time.perf_counter() - began)
        self._sound_seconds.inc(transcription.seconds - start)
        return Window(start, segments)


def _stated_seconds(file: bytes) -> float:
    """By its header, which may say nothing or be wrong. Whoever decodes it reports a fault."""
    try:
        header = soundfile.info(io.BytesIO(file))
    except soundfile.LibsndfileError:
        return 0.0
    return 0.0 if header.frames == _UNKNOWN_FRAMES else float(header.duration)
