"""How a long sound goes through the windows, with a script in place of the network."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support.whisper import END, RATE, babble, special_tokens, write_whisper

from tensorkiln import ModelError
from tensorkiln.tasks.speech import open_transcriber
from tensorkiln.tasks.speech.decoding import Impression, Rules
from tensorkiln.tasks.speech.transcription import Request, Transcription, _is_invented

SPECIAL, WINDOW = special_tokens(), 1500
FIRST_TIME = SPECIAL["notimestamps"] + 1
LOGITS = FIRST_TIME + WINDOW + 1
LOOP = [0, "so it goes " * 30]


class Scripted:
    """A reply is a list of texts and of times in seconds. Each attempt takes the next."""

    def __init__(self, replies, is_speech):
        self.replies, self.is_speech, self.heard, self.preambles = iter(replies), is_speech, [], []

    def listen(self, samples, deadline):
        self.heard.append(samples.copy())

    def logits(self, tokens, start, deadline):
        logits = np.zeros(LOGITS, np.float32)
        if list(tokens) == [SPECIAL["startoftranscript"]]:
            logits[SPECIAL["fr" if self.heard[1:] else "de"]], logits[SPECIAL["nospeech"]] = (
                20,
                30 * (not self.is_speech),
            )
            return logits
        if start == 0:
            self.preambles.append(list(tokens))
            parts = [
                each.encode() if isinstance(each, str) else [FIRST_TIME + round(50 * each)]
                for each in next(self.replies)
            ]
            self.tokens = (token for part in parts for token in part)
        logits[next(self.tokens, END)] = 40
        return logits


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    description = open_transcriber(write_whisper(tmp_path_factory.mktemp("whisper")), None).description
    rules = Rules(replace(description, context=100, suppressed=[], latest_start=None), LOGITS)

    def start(sound, *replies, is_speech=True, **options):
        session, request = Scripted(replies, is_speech), replace(Request(None, "transcribe", [], True, 0.0), **options)
        blocks = iter(np.array_split(sound, 7)) if isinstance(sound, np.ndarray) else sound
        return Transcription(blocks, request, rules, WINDOW, lambda: nullcontext(session)), session

    return start


def silence(seconds):
    return np.zeros(seconds * RATE, np.float32)


def timed(transcript):
    return [(segment.start, segment.end, segment.text) for segment in transcript.segments]


def test_timestamps_make_segments(start):
    transcript = start(babble(6), [0, "One.", 2.5, 3, " Two, déjà.", 6])[0].finish()
    assert timed(transcript) == [(0, 2.5, "One."), (3, 6, "Two, déjà.")]
    assert (transcript.text, transcript.language, transcript.duration) == ("One. Two, déjà.", "de", 6)


def test_a_time_stays_within_the_sound(start):
    assert timed(start(babble(2.01), [0, "a", 9])[0].finish()) == [(0, 2.01, "a")]


def test_windows_end_in_pauses_and_hear_each_sample_once(start):
    sound = np.concatenate([babble(25), silence(1), babble(26), silence(1), babble(10)])
    transcription, session = start(sound, ["a"], ["b"], ["c"], is_timed=False, prompt=[7])
    transcript = transcription.finish()
    np.testing.assert_array_equal(np.concatenate(session.heard), sound)
    starts, ends, texts = zip(*timed(transcript), strict=True)
    assert texts == ("a", "b", "c") and starts == (0, *ends[:2])
    assert 25 < ends[0] < 26 and 52 < ends[1] < 53 and ends[2] == transcript.duration == 63
    names = ("startoftranscript", "de", "transcribe", "notimestamps")
    assert session.preambles == [[7, *map(SPECIAL.get, names)]] * 3, "the first language stays, and no text is carried"


def test_an_endless_sound_is_read_a_window_ahead(start):
    taken = []

    def blocks():
        while True:
            taken.append(2)
            yield babble(2)

    transcription, _ = start(blocks(), ["a"], ["b"], is_timed=False)
    assert next(transcription).text == "a" and sum(taken) <= 32 and 22 < transcription.seconds <= 30
    assert next(transcription).text == "b" and sum(taken) <= 62


def test_what_follows_an_early_stop_is_heard_again(start):
    transcription, session = start(sound := babble(20), [0, "a", 8], [0, " b", 12])
    (_, cut, _), second = timed(transcription.finish())
    assert abs(cut - 8) <= 0.5 and (second[0], second[2]) == (cut, "b") and second[1] >= 19.5
    np.testing.assert_array_equal(session.heard[1], sound[round(cut * RATE) :])


def test_a_segment_that_the_context_cuts_short_is_heard_again(start):
    unending = " ".join(map(str, range(60)))
    transcription, _ = start(babble(20), [0, "a", 8, 8, unending], [0, " b", 12])
    assert transcription.finish().text == "a b"


@pytest.mark.parametrize("level", [0, 1e-3, 0.2])
def test_silence_and_steady_noise_do_not_reach_the_model(level, start):
    transcription, session = start(np.random.default_rng(0).normal(0, level, 70 * RATE).astype(np.float32))
    transcript = transcription.finish()
    assert (transcript.text, transcript.language, transcript.duration, session.heard) == ("", None, 70, [])


def test_times_count_the_silence_that_was_skipped(start):
    transcription, _ = start(np.concatenate([silence(70), babble(3)]), [0, "a", 3.3])
    [(first, last, _)] = timed(transcription.finish())
    assert 69.5 < first <= 70.1 and 72.9 < last <= 73


def test_words_that_are_timed_in_silence_are_dropped(start):
    transcription, _ = start(np.concatenate([babble(3), silence(10)]), [0, "a", 3, 8, " Thank you.", 12])
    assert transcription.finish().text == "a"


def test_a_few_words_are_dropped_where_the_model_hears_no_speech(start):
    assert start(babble(3), [0, "you", 3], is_speech=False)[0].finish().segments == []
    assert start(babble(3), [0, "a clear sentence", 3], is_speech=False)[0].finish().text == "a clear sentence"


def test_a_loop_is_tried_again_at_higher_temperatures(start):
    [segment] = start(babble(5), LOOP, LOOP, [0, "fine", 5])[0]
    assert (segment.text, segment.temperature) == ("fine", 0.4)
    [segment] = start(babble(5), LOOP, [0, "fine", 5], temperature=0.7)[0]
    assert segment.temperature == 0.8


def test_a_loop_that_stays_is_said_once(start):
    assert start(babble(5), *[LOOP] * 6)[0].finish().text == "so it goes"


def test_a_window_whose_text_is_cut_is_heard_again_in_parts(start):
    unending = " ".join(map(str, range(60)))
    transcription, session = start(sound := babble(20), [unending], ["a"], ["b"], is_timed=False)
    assert transcription.finish().text == "ab"
    np.testing.assert_array_equal(np.concatenate(session.heard[1:]), sound)


@pytest.mark.parametrize(
    ("no_speech", "certainty", "logprob", "is_invented"),
    [(0.35, 0.2, -1.6, True), (0.86, 0.3, -0.3, True), (0.06, 0.8, -1.3, False), (0.7, None, -0.3, False)],
)
def test_hard_speech_is_told_from_noise_by_several_signs(no_speech, certainty, logprob, is_invented):
    assert _is_invented(Impression(no_speech, "en", certainty), logprob, 40, 10, has_looped=False) == is_invented


def test_repeating_at_a_human_pace_is_kept(start):
    assert start(babble(10), [0, "no " * 15, 10])[0].finish().text == ("no " * 15).strip()


def test_logits_that_are_not_finite_are_an_error(start):
    transcription, session = start(babble(2))
    session.logits = lambda *_: np.full(LOGITS, np.nan, np.float32)
    with pytest.raises(ModelError, match="not finite"):
        transcription.finish()
