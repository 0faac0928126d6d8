"""Embedders, rerankers and transcribers in a batch job."""

import json
import os
import pickle
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from support.checkpoints import edit_json
from support.encoders import LONGEST, WIDTH, write_embedder, write_reranker
from support.jobs import batching, read, write_table
from support.media import identity
from support.whisper import RATE, babble, write_whisper

import tensorkiln
from tensorkiln.errors import CancelledError
from tensorkiln.system.deadlines import check_deadline
from tensorkiln.tasks.embedding.passes import Passes
from tensorkiln.tasks.speech.model import Transcriber
from tensorkiln.tools.batch import job, results

TEXTS = ["007", "NA", "", "null", "1,5", "[1, 2]", 'the "cat", is\nü 中文', "what is the query"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_embedder(folder / "embedder", steps=(), settings={"prompts": {"query": "query: "}})
    write_reranker(folder / "reranker")
    write_whisper(folder / "whisper")
    return folder


@pytest.fixture(scope="module")
def embedder(models):
    return tensorkiln.load_embedder(models / "embedder", backend="reference")


@pytest.fixture
def batch(models, tmp_path, monkeypatch, capsys):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    call = batching(capsys)
    return lambda *options, model="embedder", **more: call("--backend", "reference", *options, model=model, **more)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def write_sounds(**seconds):
    for name, length in seconds.items():
        soundfile.write(f"in/{name}.wav", babble(length), RATE)


@pytest.mark.parametrize("form", ["parquet", "categories", "csv", "tsv", "jsonl"])
def test_the_only_column_of_text_is_embedded_as_it_is_written(batch, embedder, form):
    frame = pd.DataFrame({"id": range(10, 18), "review": TEXTS})
    {
        "parquet": lambda: frame.to_parquet("in/a.parquet", row_group_size=3),
        "categories": lambda: frame.astype({"review": "category"}).to_parquet("in/a.parquet"),
        "csv": lambda: frame.to_csv("in/a.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
        "tsv": lambda: frame.to_csv("in/a.tsv", index=False, sep="\t"),
        "jsonl": lambda: frame.to_json("in/a.jsonl", orient="records", lines=True),
    }[form]()
    assert batch()["columns"] == ["path", "row", "id", "embedding", "error"]
    assert pq.read_table("out")["embedding"].type == pa.list_(pa.float32(), WIDTH)
    assert list(map(int, read()["id"])) == list(range(10, 18))
    assert_close(read()["embedding"], embedder.embed(TEXTS))


def test_each_line_of_a_text_file_is_a_row(batch, embedder):
    Path("in/a.txt").write_bytes('\ufeff007\r\n\r\n"the, cat\n a\x0cb'.encode())
    batch("--keep", "text")
    lines = ["007", "", '"the, cat', " a\x0cb"]
    assert read()["text"] == lines
    assert_close(read()["embedding"], embedder.embed(lines))


def test_the_column_is_not_guessed_among_several(batch, embedder):
    Path("in/a.csv").write_text("id,title,body\n1,007,the cat\n2,what,is\n")
    assert "--column text=COLUMN: the table has 'id', 'title', 'body'" in batch(status=1)
    assert "is one column" in batch("--column", "title,body", status=1)
    assert not Path("out").exists()
    batch("--column", "id")
    assert_close(read()["embedding"], embedder.embed(["1", "2"]))
    assert "--column was" in batch("--column", "text=body", status=1)


@pytest.mark.filterwarnings("always")
def test_bad_rows_fail_alone_and_cut_texts_are_counted_once(batch, embedder):
    texts = ["a " * 100, None, 7, "\ud800", ["a"], "cat", "b " * 100]
    Path("in/a.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts) + "{\n")
    summary = batch()
    assert summary["log"].count("were cut") == 1 and f"2 of 8 texts were cut at {LONGEST} tokens" in summary["log"]
    rows = read()
    reasons = [None, "null", "int", "column 'text'", "list", None, None, "not JSON"]
    assert all(got == want or want in got for got, want in zip(rows["error"], reasons, strict=True))
    assert [row == [None] * WIDTH for row in rows["embedding"]] == list(map(bool, reasons))
    with pytest.warns(UserWarning, match="cut"):
        assert_close([rows["embedding"][at] for at in (0, 5, 6)], embedder.embed([texts[at] for at in (0, 5, 6)]))


def test_texts_share_passes_and_one_that_fails_there_fails_alone(batch, monkeypatch):
    def run_short(passes, texts, deadline):
        sizes.append(len(texts))
        if any(len(text.tokens) > 10 for text in texts):
            raise tensorkiln.InputError("too long")
        return run(passes, texts, deadline)

    sizes, run = [], Passes.run
    monkeypatch.setattr(Passes, "run", run_short)
    write_table(text=["cat", "a" * 20, "is"])
    batch()
    assert (sizes[0], read()["error"]) == (3, [None, "too long", None])


def test_the_options_of_an_embedder(batch, models):
    write_table(text=TEXTS)
    batch("--normalize", "--dimensions", "8", "--pooling", "max", "--prompt-name", "query", "--weights", "int8")
    embedder = tensorkiln.load_embedder(models / "embedder", "int8", pooling="max", backend="reference")
    assert_close(read()["embedding"], embedder.embed(TEXTS, prompt="query: ", dimensions=8, normalize=True))


def test_a_saved_embedder_and_an_empty_table(batch, embedder):
    embedder.save("saved.kiln")
    write_table(text=pa.array([], pa.string()))
    batch(model="saved.kiln")
    assert read() == {"path": [], "row": [], "embedding": [], "error": []}
    write_table("b", text=TEXTS)
    batch(model="saved.kiln")
    assert_close(read()["embedding"], embedder.embed(TEXTS))


def test_texts_resume_wherever_the_model_lies(batch, embedder):
    write_table(text=[*TEXTS[:3], None, *TEXTS[3:]])
    batch("--max-failures", "0", status=1)
    write_table("b", text=["cat"], id=[5])
    os.rename("embedder", "moved")
    summary = batch("--weights", "f32", "--max-tokens", str(LONGEST), model="moved")
    assert (summary["resumed"], summary["processed"], read()["id"]) == (4, 6, [None] * 9 + [5])
    assert_close(np.delete(np.array(read()["embedding"], float), 3, 0), embedder.embed([*TEXTS, "cat"]))


def test_another_embedder_or_setting_is_never_mixed_in(batch):
    write_table(text=TEXTS[:2])
    batch()
    before = contents()
    for option, *value in (["--weights", "int8"], ["--max-tokens", "9"], ["--pooling", "cls"], ["--dimensions", "4"]):
        assert f"{option} was" in batch(option, *value, status=1)
    assert "--normalize was" in batch("--normalize", status=1)
    assert "the prompt was" in batch("--prompt-name", "query", status=1)
    assert "digest was" in batch("--query", "cat", model="reranker", status=1)
    changes = {
        "config.json": {"layer_norm_eps": 0.1},
        "sentence_bert_config.json": {"do_lower_case": True},
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True},
    }
    for number, (file, change) in enumerate(changes.items()):
        edit_json(shutil.copytree(Path("embedder"), Path(f"other{number}")) / file, **change)
        assert "digest was" in batch(model=f"other{number}", status=1)
    Path("embedder/model.safetensors").write_bytes(Path("embedder/model.safetensors").read_bytes()[:-4] + bytes(4))
    assert "digest was" in batch(status=1)
    assert contents() == before


def test_options_and_inputs_of_another_kind_are_refused(batch):
    Path("model.onnx").write_bytes(identity((1, 3), np.float32, (0,)))
    write_table(text=TEXTS)
    for model, *option in (
        ["embedder", "--query", "cat"],
        ["embedder", "--normalise", "unit"],
        ["embedder", "--shape", "x=1"],
        ["reranker", "--dimensions", "0"],
        ["whisper", "--max-tokens", "9"],
        ["model.onnx", "--normalize"],
    ):
        assert f"{option[0]} does not apply to {model}" in batch(*option, model=model, status=1)
    assert "there is no sound file" in batch(model="whisper", status=1)
    assert "the model's vectors have" in batch("--dimensions", "33", status=1)
    assert not Path("out").exists()


def test_a_reranker_takes_a_column_of_queries_or_one_for_all(batch):
    reranker = tensorkiln.load_reranker("reranker", backend="reference")
    write_table(question=["cat", "what", None], answer=TEXTS[:3])
    assert "--column query=COLUMN" in batch(model="reranker", status=1)
    batch("--column", "query=question", model="reranker")
    assert_close(read()["score"][:2], [*reranker.score("cat", ["007"]), *reranker.score("what", ["NA"])])
    assert read()["score"][2] is None and "'question'" in read()["error"][2]
    batch("--query", "is", "--column", "answer", "--restart", model="reranker")
    assert_close(read()["score"], reranker.score("is", TEXTS[:3]))
    assert "--query was" in batch("--query", "cat", "--column", "answer", model="reranker", status=1)


def test_a_folder_of_sound(batch):
    write_sounds(a=1, b=6)
    soundfile.write("in/c.FLAC", np.zeros(RATE), RATE)
    Path("in/d.mp3").write_text("not sound")
    os.mkfifo("in/e.wav")
    options = {"--language": "German", "--task": "translate", "--prompt": "hello"}
    batch(*sum(options.items(), ()), model="whisper")
    rows, transcriber = pq.read_table("out").to_pylist(), tensorkiln.load_transcriber("whisper", backend="reference")
    for row, duration in zip(rows, (1, 6, 1), strict=False):
        said = transcriber.transcribe(f"in/{row['path']}", language="de", task="translate", prompt="hello")
        assert (row["text"], row["language"], row["duration"], row["error"]) == (said.text, "de", duration, None)
        assert row["segments"] == [{"start": each.start, "end": each.end, "text": each.text} for each in said.segments]
    assert [row["text"] and "words" for row in rows] == ["words", "words", "", None, None]
    assert "cannot read d.mp3" in rows[3]["error"] and "regular" in rows[4]["error"]
    assert batch(*sum((options | {"--language": "de"}).items(), ()), model="whisper")["resumed"] == 5
    for change in ({"--language": "fr"}, {"--task": "transcribe"}, {"--prompt": "bye"}):
        assert f"{next(iter(change))} was" in batch(*sum((options | change).items(), ()), model="whisper", status=1)


def test_a_job_that_stops_abandons_a_recording_and_runs_none_twice(batch, monkeypatch):
    def start_slowly(transcriber, path, rate, request):
        begun.append(Path(path).name)
        if path.endswith("a.wav"):
            assert is_under_way.wait(60)
            return start(transcriber, path, rate, request)
        is_under_way.set()
        with pytest.raises(CancelledError):
            for _ in range(6000):
                check_deadline(request.deadline)
                threading.Event().wait(0.01)
        begun.append("abandoned")

    begun, start, is_under_way = [], Transcriber.start, threading.Event()
    monkeypatch.setattr(Transcriber, "start", start_slowly)
    Path("in/a.wav").touch()
    write_sounds(b=1)
    batch("--max-failures", "0", "--threads", "2", model="whisper", status=1)
    assert (sorted(begun), read()["path"]) == (["a.wav", "abandoned", "b.wav"], ["a.wav"])


def test_a_row_that_took_long_is_saved_at_once(tmp_path):
    with results.claim(tmp_path) as saved:
        row = pa.table({"path": ["a"], "error": pa.nulls(1, pa.string())})
        assert [saved.add(row, seconds) for seconds in (1, 3600)] == [False, True]
    assert len(pq.read_table(tmp_path)) == 2


@pytest.mark.parametrize(("model", "options"), [("embedder", []), ("reranker", ["--query", "a"]), ("whisper", [])])
def test_a_worker_loads_the_same_model_from_any_folder_and_no_other(batch, monkeypatch, model, options):
    def run_as_a_worker(wanted, progress):
        pickles.append(pickle.dumps(wanted.work))
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("in")
            work = pickle.loads(pickles[0])
        return run_job(replace(wanted, work=work), progress)

    write_sounds(a=1) if model == "whisper" else write_table(text=TEXTS)
    batch(*options, model=model, output="here")
    pickles, run_job = [], job.run_job
    monkeypatch.setattr(job, "run_job", run_as_a_worker)
    assert not batch(*options, model=model)["failed"]
    assert pq.read_table("out") == pq.read_table("here")
    edit_json(Path(model, "config.json"), hidden_act="relu", activation_function="relu")
    with pytest.raises(tensorkiln.ModelError, match="not the one that the job began with"):
        pickle.loads(pickles[0])
