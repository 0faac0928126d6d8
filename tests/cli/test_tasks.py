"""`embed` and `transcribe`, and what the other commands make of a task's model."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from support.encoders import WIDTH, write_embedder, write_reranker
from support.whisper import RATE, babble, write_whisper

import tensorkiln
from tensorkiln.cli import main
from tensorkiln.tasks.speech import subtitles
from tensorkiln.tasks.speech.transcription import Segment

TEXTS = ["the cat", "", 'what, is "é"; 中文', "a\N{LINE SEPARATOR}b", "123"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_embedder(folder / "embedder", steps=(), settings={"prompts": {"query": "query: "}})
    write_reranker(folder / "reranker")
    write_whisper(folder / "whisper")
    soundfile.write(folder / "a.wav", babble(3), RATE)
    soundfile.write(folder / "b.flac", babble(1, pitch=500), RATE)
    return folder


@pytest.fixture(scope="module")
def embedder(models):
    return tensorkiln.load_embedder(models / "embedder", backend="reference")


@pytest.fixture(scope="module")
def transcriber(models):
    return tensorkiln.load_transcriber(models / "whisper", backend="reference")


@pytest.fixture(scope="module")
def said(models, transcriber):
    transcripts = {name: transcriber.transcribe(models / name) for name in ("a.wav", "b.flac")}
    assert all(transcript.segments for transcript in transcripts.values())
    return transcripts


@pytest.fixture
def command(models, tmp_path, monkeypatch, capsys):
    """Runs in a copy of the models' folder."""
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "work"))

    def call(line, *more, status=0, piped=b""):
        name, *arguments = line.split()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with pytest.raises(SystemExit) as stopped:
            main([name, *["--backend", "reference"] * (name not in ("convert", "inspect")), *arguments, *more])
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return call


def assert_vectors(printed, expected):
    rows = list(map(json.loads, printed.splitlines()))
    assert [row["index"] for row in rows] == list(range(len(expected)))
    np.testing.assert_array_equal(np.float32([row["embedding"] for row in rows]), expected)


def lines_of(transcript):
    return "".join(subtitles.txt(transcript.segments))


# embed


@pytest.mark.parametrize("content", ["\n".join(TEXTS), "\ufeff" + "\r\n".join(TEXTS) + "\r\n"])
def test_each_line_gets_a_vector(command, embedder, content):
    Path("lines.txt").write_bytes(content.encode())
    assert_vectors(command("embed embedder lines.txt").out, expected := embedder.embed(TEXTS))
    assert not command("embed embedder -o out.jsonl", piped=content.encode()).out
    assert_vectors(Path("out.jsonl").read_text(), expected)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_an_array_is_written(command, embedder, count):
    command("embed embedder - -o out.npy", piped="".join(f"{number}\n" for number in range(count)).encode())
    vectors = np.load("out.npy")
    assert vectors.shape == (count, WIDTH)
    np.testing.assert_array_equal(vectors, embedder.embed(map(str, range(count))), strict=True)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_a_column_is_read(command, embedder, name):
    rows = [{"id": number, "body": text or None} for number, text in enumerate(TEXTS)]
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name == "a.jsonl":
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    else:
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";" if name == "a.csv" else "\t").writerows([rows[0], *map(dict.values, rows)])
    printed = command(f"embed embedder {name} --column body")
    assert_vectors(printed.out, embedder.embed(TEXTS))
    assert "1 of 5 rows have no 'body'" in printed.err
    assert "name its texts with --column" in command(f"embed embedder {name}", status=1).err
    assert "its columns are 'id', 'body'" in command(f"embed embedder {name} --column text", status=1).err


def test_the_options_of_embedding(command, embedder):
    expected = embedder.embed(["a", "b"], prompt_name="query", dimensions=5, normalize=True)
    assert_vectors(
        command("embed embedder --text a --text b --prompt-name query --dimensions 5 --normalize").out, expected
    )
    other = tensorkiln.load_embedder("embedder", "int8", max_tokens=5, pooling="cls", backend="reference")
    printed = command("embed embedder --text abcdef --prompt x --weights int8 --max-tokens 5 --pooling cls")
    with pytest.warns(UserWarning, match="cut"):
        assert_vectors(printed.out, other.embed(["abcdef"], prompt="x"))
    assert "1 of 1 texts were cut at 5 tokens" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "é".encode("latin-1"), "", "not text in UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "", "line 1 holds a NUL"),
        ("a.txt", b"x", "--column x", "--column needs a .csv"),
        ("a.txt", b"x", "--dimensions 33", "vectors have 32"),
        ("a.csv", b"x,y\na,b\nc,d\ne,f,g\n", "--column x", "line 4 has 3 cells"),
        ("a.jsonl", b'{"x": "a"}\n{"x"', "--column x", "line 2 is not JSON"),
        ("a.jsonl", b'{"x": 1}', "--column x", "holds int64, not text"),
        ("a.jsonl", b'{"x": ["a"]}', "--column x", "holds lists or objects"),
        ("a.parquet", b"PAR1", "--column x", "cannot read a.parquet"),
    ],
)
def test_bad_texts_leave_an_earlier_result(command, name, content, options, message):
    Path(name).write_bytes(content)
    Path("out.npy").write_text("earlier")
    assert message in command(f"embed embedder {name} {options} -o out.npy", status=1).err
    assert Path("out.npy").read_text() == "earlier"


# transcribe


def test_text_is_printed(command, said):
    assert command("transcribe whisper a.wav").out == lines_of(said["a.wav"])
    assert command("transcribe whisper - --format vtt", piped=Path("b.flac").read_bytes()).out == "".join(
        subtitles.vtt(said["b.flac"].segments)
    )
    both = command("transcribe whisper a.wav b.flac").out
    assert both == "".join(f"==> {name} <==\n{lines_of(transcript)}" for name, transcript in said.items())


@pytest.mark.parametrize("format", ["txt", "srt", "vtt"])
def test_the_suffix_chooses_the_format(command, said, format):
    assert command(f"transcribe whisper b.flac -o out.{format}").out == lines_of(said["b.flac"])
    assert Path(f"out.{format}").read_text() == "".join(getattr(subtitles, format)(said["b.flac"].segments))


def test_subtitles_keep_text_as_text():
    segments = [Segment(0.5, 3723.004, "a\n\n--> <b>", (), 0, 0, 0)]
    assert "".join(subtitles.srt(segments)) == "1\n00:00:00,500 --> 01:02:03,004\na -- > <b>\n\n"
    assert "".join(subtitles.vtt(segments)) == "WEBVTT\n\n00:00:00.500 --> 01:02:03.004\na --&gt; &lt;b&gt;\n\n"


def test_the_options_of_transcribing(command, transcriber):
    expected = transcriber.transcribe("b.flac", language="fr", task="translate", prompt="abc", timestamps=False)
    printed = command(
        "transcribe whisper b.flac --format json --language French --translate --prompt abc --no-timestamps"
    )
    report = json.loads(printed.out)
    assert [report[key] for key in ("file", "text", "language", "duration")] == ["b.flac", expected.text, "fr", 1]
    assert [each["logprob"] for each in report["segments"]] == [each.logprob for each in expected.segments] != []


def test_a_bad_file_does_not_lose_the_others(command, said):
    Path("cut.wav").write_bytes(Path("a.wav").read_bytes()[:999])
    soundfile.write("quiet.wav", np.zeros(RATE), RATE)
    printed = command("transcribe whisper cut.wav absent.wav quiet.wav b.flac -o out/ --format json", status=1)
    for message in ("cut.wav: it is cut short", "absent.wav: No such", "no speech was found in quiet.wav", "2 of 4"):
        assert message in printed.err
    written = {path.name: json.loads(path.read_bytes())["text"] for path in Path("out").iterdir()}
    assert written == {"quiet.json": "", "b.json": said["b.flac"].text}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("transcribe whisper a.wav -o a.wav", 1, "will not write over a.wav"),
        ("transcribe whisper a.wav -o whisper/config.json", 1, "it is the model"),
        ("transcribe whisper a.wav -o a.srt --format vtt", 1, "name it a.vtt"),
        ("transcribe whisper a.wav other/A.mp3 -o out/", 1, "would both be written"),
        ("transcribe whisper a.wav b.flac -o a.srt", 2, "need a folder"),
        ("transcribe whisper a.wav b.flac --format srt", 2, "add -o FOLDER/"),
        ("transcribe whisper a.wav --task transcribe --translate", 2, "contradicts"),
        ("transcribe whisper a.wav --language Klingon", 1, "not one of the model's"),
        ("transcribe whisper a.wav --temperature 3", 1, "from 0 to 2"),
        ("transcribe whisper a.wav --weights int4", 1, "'int8'"),
        ("transcribe whisper absent.wav", 1, "no such file"),
        ("transcribe embedder a.wav", 1, "tensorkiln embed"),
        ("embed whisper --text a", 1, "tensorkiln transcribe"),
        ("embed embedder absent.txt", 1, "absent.txt: No such file"),
        ("embed embedder a.wav -o a.wav", 1, "will not write over a.wav"),
        ("embed embedder --text a -o out.csv", 1, "name it out.npy"),
        ("embed embedder a.txt --text a", 2, "takes the place of FILE"),
        ("convert whisper -o a.kiln --target host", 1, "a transcriber is saved without"),
        ("convert reranker -o a.kiln --pooling cls", 1, "is a reranker, not an embedder"),
        ("run whisper a.wav", 1, "tensorkiln transcribe"),
        ("bench embedder", 1, "tensorkiln embed"),
        ("inspect openai/whisper-tiny", 1, "tensorkiln transcribe"),
    ],
)
def test_refusals_write_nothing(command, line, status, message):
    before = sorted(Path().rglob("*"))
    assert message in command(line, status=status).err
    assert sorted(Path().rglob("*")) == before


# convert and load


def test_each_task_is_saved_as_one_file(command, said):
    vectors = tensorkiln.load_embedder("embedder", pooling="cls", backend="reference").embed(TEXTS)
    scores = tensorkiln.load_reranker("reranker", "int8", backend="reference").score("cat", TEXTS)
    for name, options, noun in [
        ("embedder", "--pooling cls", "an embedder"),
        ("reranker", "--weights int8", "a reranker"),
        ("whisper", "", "a transcriber"),
    ]:
        assert noun in command(f"convert {name} -o {name}.kiln {options}").out
        shutil.rmtree(name)
    assert_vectors(command("embed embedder.kiln", piped="\n".join(TEXTS).encode()).out, vectors)
    assert (
        tensorkiln.load_reranker("reranker.kiln", backend="reference").score("cat", TEXTS).tolist() == scores.tolist()
    )
    assert command("transcribe whisper.kiln b.flac").out == lines_of(said["b.flac"])


def test_load_points_to_the_tasks(models):
    for name in (models / "embedder", "owner/repo", "hf://owner/repo"):
        with pytest.raises(tensorkiln.ModelError, match="load_embedder"):
            tensorkiln.load(name)
    with pytest.raises(tensorkiln.ModelError, match=r"No such file or directory$"):
        tensorkiln.load(models / "absent.onnx")
