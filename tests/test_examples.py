"""Runs the scripts of examples/. Photographs, speech and the detector come from a zoo beside the checkout."""

import re
import runpy
import sys

import pytest
from support.hub import skip_unless_available
from support.media import MEDIA, needs_zoo, zoo_model
from support.paths import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_sentence_search(example, tmp_path):
    skip_unless_available("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json", "model.safetensors")
    lines = ["Interest rates rose again in March.", "", "A young cat needs milk and soft meat.", "The train was late."]
    (tmp_path / "notes.txt").write_text("\n".join(lines))
    found = example("search_sentences.py", tmp_path / "notes.txt", "what do kittens eat?")
    assert len(found) == 3
    assert found[0].endswith(lines[2])
    assert float(found[0].split()[0]) > 0.4 > float(found[1].split()[0])


@needs_zoo
def test_object_detection(example):
    pictures = MEDIA / "chelsea.png", MEDIA / "astronaut.png"
    found = example("detect_objects.py", zoo_model("ssd_mobilenet_v1_uint8"), *pictures)
    assert found[0].startswith(f"{pictures[0]}: cat ")
    assert found[1].startswith(f"{pictures[1]}: person ")


@needs_zoo
def test_transcription(example):
    skip_unless_available("openai/whisper-tiny", "tokenizer.json", "model.safetensors")
    times, texts = zip(
        *(line.split("  ") for line in map(str.strip, example("transcribe.py", MEDIA / "jfk.wav"))), strict=True
    )
    assert 0 <= float(times[0]) < 1
    words = re.sub("[,.!]", "", " ".join(texts).lower())
    assert words == (
        "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
    )
