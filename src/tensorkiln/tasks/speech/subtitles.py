"""Segments as lines or subtitles. What is said stays text in each format."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator

from tensorkiln.tasks.speech.transcription import Segment


def txt(segments: Iterable[Segment]) -> Iterator[str]:
    return (f"{_line(segment)}\n" for segment in segments)


def srt(segments: Iterable[Segment]) -> Iterator[str]:
    """It has no escapes, so the arrow of a cue's times is broken up."""
    for number, segment in enumerate(segments, 1):
        yield f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '-- >')}\n\n"


def vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in segments:
        yield f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, mark: str) -> str:
    return " --> ".join(_time(round(1000 * seconds), mark) for seconds in (segment.start, segment.end))


def _time(milliseconds: int, mark: str) -> str:
    minutes, seconds = divmod(milliseconds // 1000, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{mark}{milliseconds % 1000:03}"
