"""SRT and WebVTT."""

from tensorkiln.tasks.speech.subtitles import srt, vtt
from tensorkiln.tasks.speech.transcription import Segment

SEGMENTS = [
    Segment(start, end, text, (), 0.0, 0.0, 0.0)
    for start, end, text in [(0, 1.001, "Déjà vu."), (59.9996, 360_061.5, "a & b\n\n3\n00:01 --> 00:02")]
]


def test_what_is_said_stays_within_its_cue_in_srt():
    assert list(srt(SEGMENTS)) == [
        "1\n00:00:00,000 --> 00:00:01,001\nDéjà vu.\n\n",
        "2\n00:01:00,000 --> 100:01:01,500\na & b 3 00:01 -- > 00:02\n\n",
    ]


def test_what_is_said_stays_within_its_cue_in_vtt():
    assert list(vtt(SEGMENTS)) == [
        "WEBVTT\n\n",
        "00:00:00.000 --> 00:00:01.001\nDéjà vu.\n\n",
        "00:01:00.000 --> 100:01:01.500\na &amp; b 3 00:01 --&gt; 00:02\n\n",
    ]


def test_nothing_said_is_still_a_valid_file():
    assert (list(srt([])), list(vtt([]))) == ([], ["WEBVTT\n\n"])
