"""Whisper, compiled, against transformers."""

import numpy as np
import pytest
from support.whisper import RATE, WINDOW, write_whisper
from support.whisper_cases import CASES, SOUND, assert_answers

import tensorkiln
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.program import Port
from tensorkiln.model.saving import save_program
from tensorkiln.tasks.speech.sources import Whisper
from tensorkiln.tasks.speech.whisper import _Whisper
from tensorkiln.tasks.text.checkpoint import Safetensors

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support import torch_whisper  # noqa: E402


@pytest.mark.parametrize("mels", [80, 128])
def test_the_spectrogram(mels, tmp_path):
    write_whisper(tmp_path, num_mel_bins=mels)
    config = Whisper(num_mel_bins=mels, max_source_positions=50 * WINDOW)
    with NativeBuilder(Graph()).active() as build:
        net = _Whisper(build, Safetensors([]), None, config)
        save_program(net.program({Port("mels", None, None): net.spectrogram()}), path := tmp_path / "mels.kiln")
    model, noise = tensorkiln.load(path), np.random.default_rng(0).uniform(-1, 1, WINDOW * RATE)
    for sound in (SOUND, noise, 1e-4 * noise[:100], np.zeros(1)):
        got = model.run({"samples": np.pad(sound, (0, WINDOW * RATE - len(sound))).astype(np.float32)[None]})["mels"]
        np.testing.assert_allclose(got, torch_whisper.features(tmp_path, sound).transpose(1, 2), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_its_saved_file_and_its_copy_by_transformers(case, tmp_path):
    want = torch_whisper.answers(folder := write_whisper(tmp_path / "model", **CASES[case]), case)
    assert_answers(model := tensorkiln.load_transcriber(folder), case, want, slice(None))
    assert not any(half.fallbacks for half in model._halves)
    model.save(tmp_path / "model.kiln")
    for kind in (transformers.WhisperForConditionalGeneration, transformers.WhisperProcessor):
        kind.from_pretrained(folder).save_pretrained(tmp_path / "copy")
    for source in ("model.kiln", "copy"):
        assert_answers(tensorkiln.load_transcriber(tmp_path / source, backend="reference"), case, want, slice(None))
