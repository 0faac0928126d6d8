"""Embeddings, reranking and transcription, through OpenAI's own client."""

import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionVerbose, TranslationVerbose
from support.encoders import LONGEST, WIDTH, write_embedder, write_reranker
from support.servers import openai_client, serving, wait_until
from support.whisper import RATE, babble, write_whisper

import tensorkiln
from tensorkiln.cli import main
from tensorkiln.tasks.speech import subtitles

EMBED, RERANK, TRANSCRIBE = "/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"
TEXTS, LONG = ["the cat", "", "né 中文", "what is"], "x " * 100
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
GATE = """
import os, time
from tensorkiln.system.deadlines import check_deadline
from tensorkiln.tasks.embedding.passes import Passes
from tensorkiln.tasks.speech.session import Session
from tensorkiln.tools.serve.audio import _Turns

def noted(self, work, run=_Turns.run):
    open(os.environ["GATE"] + ".queued", "w").close()
    return run(self, work)

def gated(run):
    def held(self, given, deadline):
        while os.path.exists(os.environ["GATE"]):
            open(os.environ["GATE"] + ".reached", "w").close()
            check_deadline(deadline)
            time.sleep(0.005)
        with open(os.environ["GATE"] + ".passed", "a") as log:
            print(len(given), file=log)
        return run(self, given, deadline)
    return held

Passes.run, Session.listen, _Turns.run = gated(Passes.run), gated(Session.listen), noted
"""


def encoded(samples, kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, RATE, format=kind)
    return file.getvalue()


SOUND, CLIP = encoded(babble(9)), encoded(babble(1))


def form(*parts):
    head = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % (name.encode(), content) for name, content in parts) + b"--edge--\r\n"


REQUESTS = {
    "embedder": (EMBED, b'{"input": "a"}', {}),
    "reranker": (RERANK, b'{"query": "a", "documents": ["b"]}', {}),
    "whisper": (TRANSCRIBE, form(("file", CLIP)), FORM),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_embedder(folder / "embedder", settings={"prompts": {"query": "query: "}})
    write_reranker(folder / "reranker")
    write_whisper(folder / "whisper")
    return folder


def started(folder, gate, *options):
    models = (folder / name for name in REQUESTS)
    return serving(*models, "--backend", "reference", *options, prelude=GATE, GATE=str(folder / gate))


@contextmanager
def closed(gate):
    """Gives what waits until some work has come to the gate."""
    gate.with_suffix(".reached").unlink(missing_ok=True)
    gate.touch()
    try:
        yield lambda: wait_until(gate.with_suffix(".reached").exists)
    finally:
        gate.unlink()


@pytest.fixture(scope="module")
def server(folder):
    limits = "--max-audio-seconds", 12, "--max-body-bytes", 2 << 20, "--max-memory", 8 << 20, "--max-queue", 8
    with started(folder, "gate", *limits, "--allow-origin", "https://app.test") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def embedder(folder):
    return tensorkiln.load_embedder(folder / "embedder", backend="reference")


@pytest.fixture(scope="module")
def whisper(folder):
    return tensorkiln.load_transcriber(folder / "whisper", backend="reference")


def vectors(answer):
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data], np.float32)


def refusal(server, *request):
    status, answer = server.ask(*request)
    return f"{status} {answer['error']['message']}"


def test_the_models_are_listed_and_keep_to_their_routes(server, client):
    listed = [(model.id, model.kind) for model in client.models.list()]
    assert listed == [("embedder", "embedder"), ("reranker", "reranker"), ("whisper", "transcriber")]
    assert client.models.retrieve("reranker").max_model_len == LONGEST
    with pytest.raises(openai.NotFoundError, match=r"no embedder 'reranker'.* 'reranker' at /v1/rerank"):
        client.embeddings.create(model="reranker", input="a")
    with pytest.raises(openai.NotFoundError, match="no transcriber 'embedder'"):
        client.audio.transcriptions.create(model="embedder", file=CLIP)
    with pytest.raises(openai.NotFoundError, match="no language model: the server has 'embedder'"):
        client.chat.completions.create(model="embedder", messages=[{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_embeddings_are_those_of_the_library(client, embedder, encoding):
    def ask(texts, **options):
        return client.embeddings.create(
            model="text-embedding-3-small", input=texts, encoding_format=encoding, **options
        )

    np.testing.assert_array_equal(vectors(ask(TEXTS)), embedder.embed(TEXTS))
    np.testing.assert_array_equal(vectors(ask(TEXTS, dimensions=5)), embedder.embed(TEXTS, dimensions=5))
    for prompt in ({"prompt_name": "query"}, {"prompt": "query: "}):
        np.testing.assert_array_equal(vectors(ask("cat", extra_body=prompt)), embedder.embed(["query: cat"]))
    answer = ask(["the cat", LONG])
    assert (answer.model, [item.truncated for item in answer.data]) == ("embedder", [False, True])
    assert (answer.usage.prompt_tokens, answer.usage.truncated_texts) == (4 + LONGEST, 1)


def test_documents_are_ranked(server, folder):
    scores = tensorkiln.load_reranker(folder / "reranker", backend="reference").score("cat", TEXTS)
    order = np.argsort(-scores).tolist()
    results = server.ask(RERANK, {"query": "cat", "documents": TEXTS, "top_n": 9})[1]["results"]
    assert results == [{"index": at, "relevance_score": float(scores[at]), "truncated": False} for at in order]
    asked = {"query": "cat", "documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": True}
    assert [each["document"]["text"] for each in server.ask(RERANK, asked)[1]["results"]] == [
        TEXTS[at] for at in order[:2]
    ]
    assert server.ask(RERANK, {"query": "cat", "documents": []})[1]["results"] == []
    assert server.ask(RERANK, {"query": "cat", "documents": [LONG]})[1]["results"][0]["truncated"]
    assert server.metric("tensorkiln_truncated_texts_total", model="reranker") == 1


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        (EMBED, {"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        (EMBED, {"input": [1, 2]}, 400, "another tokenizer"),
        (EMBED, {"input": []}, 400, "$.input"),
        (EMBED, {"input": ["a", None]}, 400, "input[1] is None"),
        (EMBED, {"input": "\ud800"}, 400, "input[0] is not valid Unicode"),
        (EMBED, {"input": ["a"] * 2049}, 413, "2049 texts"),
        (EMBED, {"input": " " * (1 << 20) + "a"}, 413, "1048577 characters"),
        (EMBED, {"dimensions": WIDTH + 1}, 400, f"vectors have {WIDTH}"),
        (EMBED, {"dimensions": 0}, 400, "dimensions"),
        (EMBED, {"encoding_format": "int8"}, 400, "encoding_format"),
        (EMBED, {"prompt_name": "passage"}, 400, "it has 'query'"),
        (EMBED, {"input_type": "query"}, 400, "prompt_name"),
        (EMBED, {"truncate": False}, 400, "truncate is False"),
        (RERANK, {"documents": [{"image": "a"}]}, 400, "documents[0] is of the type dict"),
        (RERANK, {"query": None}, 400, "query"),
        (RERANK, {"top_n": 0}, 400, "top_n"),
        (RERANK, {"rank_fields": ["title"]}, 400, "rank_fields"),
    ],
)
def test_bad_texts_and_options_are_refused(server, path, fields, status, cause):
    message = refusal(server, path, {"input": "a", "query": "a", "documents": ["b"]} | fields)
    assert message.startswith(str(status)) and cause in message


def test_each_form_of_a_transcript(client, whisper):
    def ask(**options):
        return client.audio.transcriptions.create(model="whisper-1", file=SOUND, **options)

    expected = whisper.transcribe(SOUND)
    assert ask().text == expected.text and ask(response_format="text") == f"{expected.text}\n"
    assert ask(response_format="srt") == "".join(subtitles.srt(expected.segments))
    assert ask(response_format="vtt") == "".join(subtitles.vtt(expected.segments))
    answer = ask(response_format="verbose_json", timestamp_granularities=["segment"], chunking_strategy="auto")
    verbose = TranscriptionVerbose.model_validate(answer.to_dict(), strict=True)
    assert (verbose.duration, verbose.text) == (9, expected.text)
    spans = [(each.start, each.end, each.text) for each in expected.segments]
    assert [(each.start, each.end, each.text.strip()) for each in verbose.segments] == spans
    *deltas, done = ask(stream=True)
    assert len(deltas) > 1 and "".join(each.delta for each in deltas).rstrip() == done.text == expected.text


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of translations
def test_the_options_reach_the_transcriber(client, whisper):
    def facts(segments):
        return [(list(each.tokens), getattr(each, "avg_logprob", None) or each.logprob) for each in segments]

    options, given = {"prompt": "né", "temperature": 0.5}, {"model": "any", "response_format": "verbose_json"}
    answer = client.audio.transcriptions.create(file=CLIP, language="fr", **options, **given)
    assert answer.language == "french" and answer.segments
    assert facts(answer.segments) == facts(whisper.transcribe(CLIP, language="fr", **options).segments)
    answer = TranslationVerbose.model_validate(client.audio.translations.create(file=CLIP, **given).to_dict())
    assert answer.language == "english"
    assert facts(answer.segments) == facts(whisper.transcribe(CLIP, task="translate").segments)
    answer = client.audio.transcriptions.create(file=encoded(np.zeros(RATE)), **given)
    assert (answer.text, answer.segments, answer.duration) == ("", [], 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities is 'word'"),
        ({"include": ["logprobs"]}, "include is 'logprobs'"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "cannot be srt"),
        ({"language": "xx"}, "de, en, fr"),
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": "nan"}, "from 0 to 2"),
        ({"file": b"not a sound", "stream": True}, "cannot read"),
        ({"file": b""}, "cannot read"),
    ],
)
def test_bad_sounds_and_options_are_refused(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.audio.transcriptions.create(**{"model": "any", "file": CLIP} | options)


def test_bad_forms_are_refused(server):
    assert refusal(server, TRANSCRIBE, CLIP, {"Content-Type": "audio/wav"}).startswith("415 Content-Type")
    for body, cause in [
        (form(("model", b"any")), "400 the request is refused: Object missing required field `file`"),
        (form(("file", CLIP), ("file", CLIP)), "400 the form has file more than once"),
        (form(("file", CLIP))[:-500], "400 the form is malformed: it lacks its last boundary"),
        (b"--edge\r\nno header\r\n\r\n", "400 the form is malformed"),
        (form(("file", CLIP), ("prompt", b"\xff")), "400 prompt is not UTF-8"),
        (form(("file", CLIP), ("prompt", b"a" * 70_000)), "413 prompt has over"),
        (form(*[("other", b"")] * 65), "413 the form has over 64 parts"),
        (form(("file", bytes(2 << 20))), "413 the body is larger"),
    ]:
        assert refusal(server, TRANSCRIBE, body, FORM).startswith(cause)


def test_a_small_file_of_a_long_sound_is_refused(server, client):
    before = server.metric("tensorkiln_audio_seconds_total", model="whisper")
    with pytest.raises(openai.APIStatusError, match=r"413.*limit of 12 seconds"):
        client.audio.transcriptions.create(model="any", file=encoded(np.zeros(60 * RATE), "FLAC"))
    assert server.metric("tensorkiln_audio_seconds_total", model="whisper") == before
    untold = bytearray(encoded(np.concatenate([babble(2), np.zeros(60 * RATE)]), "FLAC"))
    untold[22:26] = bytes(4)  # the count of samples, as a recorder that writes to a pipe leaves it
    events = client.audio.transcriptions.create(model="any", file=bytes(untold), stream=True)
    with pytest.raises(openai.APIError, match="limit of 12 seconds"):
        list(events)


@pytest.mark.parametrize("name", REQUESTS)
def test_pages_of_other_sites_are_refused(server, name):
    path, body, headers = REQUESTS[name]
    for foreign in ({"Origin": "https://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        assert refusal(server, path, body, headers | foreign).startswith("403")
    assert server.ask(path, body, headers | {"Origin": "https://app.test"})[0] == 200


def left_open(server, path, body, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items())
    return server.open_socket(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode() + body)


@pytest.mark.parametrize("name", ["embedder", "whisper"])
def test_a_full_queue_refuses_and_empties_when_its_clients_leave(server, folder, name):
    with closed(folder / "gate") as reached:
        sockets = [left_open(server, *REQUESTS[name]) for _ in range(8)]
        reached()
        wait_until(lambda: server.metric("tensorkiln_pending_requests", model=name) == 8)
        assert refusal(server, *REQUESTS[name]).startswith("503 the queue") and server.ask("/health")[0] == 200
        for each in sockets:
            each.close()
        wait_until(lambda: server.metric("tensorkiln_pending_requests", model=name) == 0)
    assert server.ask(*REQUESTS[name])[0] == 200


def test_what_a_request_will_hold_counts_against_the_memory(server, folder):
    wide = json.dumps({"input": ["a" * 800_000 + "\N{GRINNING FACE}"]}).encode()  # 4 bytes a character, once read
    with closed(folder / "gate") as reached, left_open(server, EMBED, wide, {}):
        reached()
        assert refusal(server, TRANSCRIBE, form(("file", SOUND)), FORM).startswith("503 other requests hold")


def test_sounds_take_turns_by_the_window(client, folder):
    with ThreadPoolExecutor(2) as threads:
        with closed(folder / "gate") as reached:
            answers = [threads.submit(client.audio.transcriptions.create, model="any", file=encoded(babble(12)))]
            reached()
            (folder / "gate.passed").write_text("")
            (folder / "gate.queued").unlink()
            answers.append(threads.submit(client.audio.transcriptions.create, model="any", file=encoded(babble(0.7))))
            wait_until((folder / "gate.queued").exists)
        assert all(answer.result().text for answer in answers)
    assert str(round(0.7 * RATE)) in (folder / "gate.passed").read_text().split()[1:-1]


def test_a_shutdown_ends_the_work(folder):
    with (
        started(folder, "last", "--shutdown-timeout", 0) as server,
        closed(folder / "last") as reached,
        ThreadPoolExecutor(3) as threads,
    ):
        answers = [threads.submit(refusal, server, *request) for request in REQUESTS.values()]
        reached()
        wait_until(lambda: all(server.metric("tensorkiln_pending_requests", model=name) for name in REQUESTS))
        server.process.send_signal(signal.SIGTERM)
        assert {answer.result() for answer in answers} == {"503 the server is shutting down"}
        assert server.process.wait(60) == 0 and "Traceback" not in server.process.stdout.read()


def test_the_token_and_the_timeout(folder):
    with started(folder, "stuck", "--token", "sesame", "--timeout", 0.1) as server, closed(folder / "stuck"):
        for path, body, headers in REQUESTS.values():
            assert refusal(server, path, body, headers).startswith("401")
            assert refusal(server, path, body, headers | {"Authorization": "Bearer sesame"}).startswith("504")


def test_an_option_needs_a_model_of_its_kind(folder, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["serve", str(folder / "reranker"), "--port", "0", "--pooling", "cls"])
    assert "--pooling applies to embedders, and none is given" in capsys.readouterr().err
