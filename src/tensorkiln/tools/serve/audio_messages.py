"""The requests and answers of OpenAI's transcriptions and translations."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from starlette.exceptions import HTTPException

from tensorkiln.errors import InputError
from tensorkiln.tasks.speech import subtitles
from tensorkiln.tasks.speech.languages import NAMES
from tensorkiln.tasks.speech.transcription import Segment, Transcript, Transcription
from tensorkiln.tools.serve.fields import Unbuilt, check_built
from tensorkiln.tools.serve.forms import read_form
from tensorkiln.tools.serve.long_json import read_as
from tensorkiln.tools.serve.responses import PacedResponse, to_json

_MOST_FIELD_BYTES = 1 << 16
_FRAMES_A_SECOND = 100
_OFF = """
    word_timestamps diarize translate without_timestamps no_timestamps condition_on_previous_text clip_timestamps top_k
    min_p frequency_penalty presence_penalty no_repeat_ngram_size use_beam_search offset_t duration max_len
"""
_ABSENT = """
    include keywords languages known_speaker_names known_speaker_references hotwords prefix initial_prompt to_language
    suppress_tokens seed max_completion_tokens max_new_tokens no_speech_threshold logprob_threshold
    compression_ratio_threshold
"""
_UNBUILT: Unbuilt = {
    **dict.fromkeys(_ABSENT.split(), ()),
    **dict.fromkeys(_OFF.split(), ("false", "0", "0.0")),
    **dict.fromkeys(("beam_size", "best_of", "n", "top_p", "repetition_penalty", "length_penalty"), ("1", "1.0")),
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    "vad_filter": ("true", "1"),
}


class Transcribe(Struct, kw_only=True):
    file: bytes
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    task: Literal["transcribe", "translate"] = "transcribe"


class Window(NamedTuple):
    start: float
    segments: list[Segment]


def read_audio_request(content_type: str, body: bytearray, *, translates: bool) -> Transcribe:
    """An empty field counts as absent."""
    fields: dict[str, Any] = {}
    for name, content in read_form(content_type, body):
        if name in fields:
            raise InputError(f"the form has {name} more than once")
        if name == "file":
            fields[name] = content
        elif content and name in Transcribe.__struct_fields__:
            fields[name] = _value(name, _text(name, content))
        elif content:
            check_built(name.partition("[")[0], content[:200].decode(errors="replace").lower(), _UNBUILT)
    if translates and fields.setdefault("task", "translate") != "translate":
        raise InputError(f"task is {fields['task']!r:.80}, but this endpoint translates")
    request = read_as(Transcribe, fields)
    if request.stream and request.response_format not in ("json", "text"):
        raise InputError(f"a stream has only the text, so its response_format cannot be {request.response_format}")
    return request


def _text(name: str, content: bytes) -> str:
    if len(content) > _MOST_FIELD_BYTES:
        raise HTTPException(413, f"{name} has over {_MOST_FIELD_BYTES} bytes")
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8") from None


def _value(name: str, text: str) -> object:
    """What cannot be converted stays text, which the check of the types refuses."""
    if name == "stream":
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    try:
        return float(text) if name == "temperature" else text
    except ValueError:
        return text


def transcript_of(transcription: Transcription, windows: Sequence[Window]) -> Transcript:
    return transcription.finish([segment for window in windows for segment in window.segments])


def write_transcript(asked: Transcribe, transcription: Transcription, windows: Sequence[Window]) -> PacedResponse:
    form, transcript = asked.response_format, transcript_of(transcription, windows)
    if form == "text":
        return PacedResponse([f"{transcript.text}\n".encode()], "text/plain")
    if form in ("srt", "vtt"):
        cues, media_type = (subtitles.srt, "text/plain") if form == "srt" else (subtitles.vtt, "text/vtt")
        return PacedResponse(["".join(cues(transcript.segments)).encode()], media_type)
    document: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": transcript.duration}}
    if form == "verbose_json":
        segments = [{"id": number, **each} for number, each in enumerate(_segments(transcription, windows))]
        code = "en" if asked.task == "translate" else transcript.language or ""
        document |= {"task": asked.task, "language": NAMES.get(code, code)}
        document |= {"duration": transcript.duration, "segments": segments}
    return PacedResponse([to_json(document)], "application/json")


def _segments(transcription: Transcription, windows: Sequence[Window]) -> Iterator[dict[str, Any]]:
    for window in windows:
        text = transcription.text(window.segments).strip().encode()
        for segment in window.segments:
            yield {
                "seek": round(window.start * _FRAMES_A_SECOND),
                "start": segment.start,
                "end": segment.end,
                "text": transcription.text([segment]),
                "tokens": segment.tokens,
                "temperature": segment.temperature,
                "avg_logprob": segment.logprob,
                "compression_ratio": len(text) / len(zlib.compress(text)),
                "no_speech_prob": segment.no_speech,
            }
