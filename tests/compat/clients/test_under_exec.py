"""Real clients give the same answers under `tensorkiln exec` as on their own runtime."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import stand_ins
from support.hub import skip_unless_available
from support.media import MEDIA, needs_zoo

PROGRAMS = Path(__file__).with_name("programs.py")
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "1",
}
TOKENIZER = ("config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, setting in (OFFLINE | dict.fromkeys(("U2NET_HOME", "YOLO_CONFIG_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(name, setting)


def run(client, *files, launcher=()):
    command = [*launcher, sys.executable, PROGRAMS, client, "answers.npz", *files]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert "tensorkiln exec: warning" not in finished.stderr
    with np.load("answers.npz") as answers:
        return dict(answers)


def assert_agrees(client, *files, within, **others):
    """Floats agree `within` that much, or as `others` has it for their name. The rest are equal. Gives the answers."""
    theirs, ours = run(client, *files), run(client, *files, launcher=[sys.executable, "-m", "tensorkiln", "exec", "--"])
    assert set(ours.pop("makers")) == {"tensorkiln"}
    assert set(theirs.pop("makers")) & {"onnxruntime", "ai_edge_litert"}
    assert ours.keys() == theirs.keys()
    for name, want in theirs.items():
        assert want.size, f"{name} is empty"
        if want.dtype.kind == "f" or name in others:
            print(f"{client}, {name} {want.shape}: differs by {np.abs(ours[name] - want.astype(float)).max():.1e}")
            np.testing.assert_allclose(ours[name], want.astype(float), 0, others.get(name, within), False, name)
        else:
            np.testing.assert_array_equal(ours[name], want, name, strict=True)
    return ours


def downloaded(repository, *files):
    """A folder of links to these files alone."""
    skip_unless_available(repository, *files)
    for file in files:
        (link := Path("model", file).absolute()).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(hf_hub_download(repository, file))
    return Path("model").absolute()


@pytest.fixture
def minilm():
    return downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", *TOKENIZER)


@pytest.fixture
def portrait():
    """It comes with the package."""
    return Path(pytest.importorskip("skimage").__file__).parent / "data/astronaut.png"


@needs("nudenet")
def test_nudenet(portrait):
    assert "FACE_FEMALE" in assert_agrees("nudenet", portrait, within=1e-5)["class"]


@needs("insightface")
def test_insightface(portrait, tmp_path):
    stand_ins.write_scrfd(tmp_path / "detector.onnx")
    stand_ins.write_arcface(tmp_path / "recogniser.onnx")
    # A key point that moves by a rounding moves some pixels of the aligned face by a level.
    assert_agrees("insightface", portrait, tmp_path, within=1e-3, det_score=1e-5)


@needs("optimum")
def test_optimum(minilm, tmp_path):
    run("tiny_decoder", tmp_path / "decoder")
    assert len(np.unique(assert_agrees("optimum", minilm, tmp_path / "decoder", within=2e-5)["tokens True"])) > 8


@needs("optimum")
@needs("sentence_transformers")
def test_sentence_transformers(minilm):
    assert_agrees("sentence_transformers", minilm, within=1e-5)


@needs("fastembed")
def test_fastembed(minilm):
    (minilm / "model.onnx").symlink_to(minilm / "onnx/model.onnx")
    assert_agrees("fastembed", minilm, within=1e-5)


@needs("rembg")
def test_rembg(portrait, tmp_path):
    stand_ins.write_u2net(tmp_path / "u2net.onnx")
    cut = assert_agrees("rembg", portrait, tmp_path / "u2net.onnx", within=0, cutout=1)["cutout"]
    assert np.ptp(cut[..., 3]) > 200


@needs_zoo
@pytest.mark.parametrize("client", [pytest.param(name, marks=needs(name)) for name in ("silero_vad", "faster_whisper")])
def test_voice_detectors(client):
    answers = assert_agrees(client, MEDIA / "jfk.wav", within=1e-4)
    assert all(len(spans) > 1 for name, spans in answers.items() if name.startswith("spans"))


@needs("piper")
def test_piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    assert_agrees("piper", downloaded("rhasspy/piper-voices", voice, f"{voice}.json") / voice, within=1e-3)


@needs("ultralytics")
@needs("nudenet")
def test_ultralytics_on_onnx_runtime():
    """nudenet's file is a trained YOLOv8, as Ultralytics exported it."""
    run("ultralytics_settings")
    model = Path(importlib.util.find_spec("nudenet").origin).with_name("320n.onnx")
    assert "FACE_MALE" in assert_agrees("ultralytics", model, "320", within=1e-5, boxes=0.01)["names"]


@needs("ultralytics")
@needs("ai_edge_litert")
def test_ultralytics_on_litert():
    run("ultralytics_settings")
    stand_ins.write_yolo_tflite(Path("yolo.tflite"))
    assert len(assert_agrees("ultralytics", "yolo.tflite", "160", within=1e-5, boxes=0.01)["names"]) > 1
