"""A head on an embedder."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.encoders import write_embedder

import tensorkiln
from tensorkiln import InputError

ROWS = [
    (f'{word}, {word}; "{word}"\n{word} {mark}', label)
    for word, label in (("cat", "pet"), ("what", "é"))
    for mark in "abcde"
]


def delimited(delimiter, heading=("text", "label")):
    quoted = [(f'"{text.replace(chr(34), chr(34) * 2)}"', label) for text, label in ROWS]
    return "".join(delimiter.join(row) + "\n" for row in (heading, *quoted))


FORMS = {
    "excel.csv": "\ufeff" + f"My notes;\n\n{delimited(';', ('Text', 'Label '))};\n".replace("\n", "\r\n"),
    "tabs.tsv": delimited("\t"),
    "lines.jsonl": "".join(json.dumps({"id": 1, "text": text, "label": label}) + "\n" for text, label in ROWS),
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"), num_hidden_layers=1)


def test_every_form_of_the_data_gives_the_same_model(tune, embedder, tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / "texts" / label).mkdir(exist_ok=True, parents=True)
        (tmp_path / "texts" / label / f"{number}.txt").write_text(text + "\n", "utf-8")
    assert tune(embedder, tmp_path / "texts")["accuracy"] == 1
    expected = tune.output.read_bytes()
    for name, content in FORMS.items():
        (tmp_path / name).write_bytes(content.encode())
        tune(embedder, tmp_path / name)
        assert tune.output.read_bytes() == expected, name


def test_the_result_classifies_texts_and_still_embeds(command, embedder):
    Path("notes.csv").write_text(delimited(",") + "no label,\n,pet\n", "utf-8")
    report = json.loads(
        command("finetune", str(embedder), *["notes.csv", "-o", "tuned.kiln", "--backend", "reference", "--json"])
    )
    assert [each["name"] for each in report["skipped"]] == ["row 11 of notes.csv", "row 12 of notes.csv"]
    classifier, texts = tensorkiln.load_classifier("tuned.kiln"), [ROWS[0][0], ROWS[-1][0]]
    assert [[each.label for each in found] for found in classifier.classify(texts)] == [["pet", "é"], ["é", "pet"]]
    [best] = classifier.classify(texts[1], 1)
    Path("text.txt").write_text(texts[1])
    for given in (texts[1], "text.txt"):
        assert json.loads(command("run tuned.kiln --json --top 1", given))["classes"] == [best.to_json()]
    assert "cannot read missing.txt" in command("run tuned.kiln missing.txt", status=1)
    Path("new.jsonl").write_text(FORMS["lines.jsonl"])
    command("batch tuned.kiln new.jsonl -o results")
    assert [each[0]["label"] for each in pq.read_table("results")["classes"].to_pylist()] == [
        label for _, label in ROWS
    ]
    vectors = [tensorkiln.load_embedder(each, backend="reference").embed(texts) for each in (embedder, "tuned.kiln")]
    np.testing.assert_array_equal(*vectors)
    command("quantize tuned.kiln -o small.kiln")
    assert tensorkiln.load_classifier("small.kiln", backend="reference").classify(texts[1])[0].label == best.label


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"sentence,label\nhello,a\n", {}, "needs one column 'text' and one 'label', but has 'sentence', 'label'"),
        (b"text,label\n\xe9,a\n", {}, "not text in UTF-8"),
        (b"text,label\n", {}, "no rows"),
        (delimited(",").encode(), {"layers": 1}, "'layers' does not apply to texts"),
    ],
)
def test_what_cannot_be_learnt_is_an_error(tune, embedder, tmp_path, content, options, message):
    (table := tmp_path / "table.csv").write_bytes(content)
    with pytest.raises((InputError, tensorkiln.UnsupportedError), match=message):
        tune(embedder, table, **options)


def test_a_model_without_a_tokenizer_takes_no_texts(tune, tmp_path):
    (table := tmp_path / "table.csv").write_text(delimited(","), "utf-8")
    with pytest.raises(tensorkiln.UnsupportedError, match="texts need an embedder"):
        tune(data=table)
