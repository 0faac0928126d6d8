"""A program for each client, as its users write one: `programs.py CLIENT ANSWERS.npz FILE...`.

None of them knows of tensorkiln. Each is given its models as local files.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from PIL import Image

TEXTS = ["The kiln fires at dawn.", "Invoice 2048 is overdue, and the reminder was sent twice.", "Glaze", "Où est-il ?"]


def nudenet(picture):
    from nudenet import NudeDetector

    detector = NudeDetector()
    mirrored = np.asarray(Image.open(picture))[:, ::-1, ::-1].copy()
    found = [*detector.detect(picture), *(item for one in detector.detect_batch([picture, mirrored]) for item in one)]
    return {key: [item[key] for item in found] for key in ("class", "score", "box")}


def insightface(picture, folder):
    import cv2
    from insightface.app import FaceAnalysis

    analysis = FaceAnalysis(folder)
    analysis.prepare(ctx_id=-1, det_size=(160, 160), det_thresh=0.6)
    recognition = analysis.models["recognition"]
    recognition.session = pickle.loads(pickle.dumps(recognition.session))
    faces = analysis.get(cv2.imread(picture))
    return {key: [getattr(face, key) for face in faces] for key in ("bbox", "kps", "det_score", "normed_embedding")}


def optimum(encoder, decoder):
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, pipeline
    from transformers import AutoTokenizer

    tokenizer, answers = AutoTokenizer.from_pretrained(encoder), {}
    for is_bound in (False, True):
        model = ORTModelForFeatureExtraction.from_pretrained(encoder, subfolder="onnx", use_io_binding=is_bound)
        answers[f"states {is_bound}"] = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).last_hidden_state
        writer = ORTModelForCausalLM.from_pretrained(decoder, export=True, use_io_binding=is_bound)
        answers[f"tokens {is_bound}"] = writer.generate(torch.tensor([[5, 9, 2], [7, 1, 30]]), max_new_tokens=12)
    return answers | {"pipeline": pipeline("feature-extraction", model=model, tokenizer=tokenizer)(TEXTS[0])}


def tiny_decoder(folder):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return {}


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    return {
        "vectors": SentenceTransformer(folder, backend="onnx").encode(TEXTS, batch_size=3, normalize_embeddings=True)
    }


def fastembed(folder):
    from fastembed import TextEmbedding

    options = {"specific_model_path": folder, "cache_dir": "fastembed", "local_files_only": True}
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", **options)
    return {"vectors": list(model.embed(TEXTS)), "of workers": list(model.embed(TEXTS, batch_size=1, parallel=2))}


def rembg(picture, model):
    from rembg import new_session, remove

    return {"cutout": remove(Image.open(picture), session=new_session("u2net_custom", model_path=model))}


def silero_vad(sound):
    import soundfile
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    samples, answers = torch.from_numpy(soundfile.read(sound, dtype="float32")[0]), {}
    for opset, rate in ((16, 16000), (16, 8000), (15, 16000)):
        model, heard = load_silero_vad(onnx=True, opset_version=opset), samples[:: 16000 // rate]
        spans = get_speech_timestamps(heard, model, sampling_rate=rate)
        answers[f"spans {opset} {rate}"] = [(span["start"], span["end"]) for span in spans]
        answers[f"chances {opset} {rate}"] = model.audio_forward(heard, rate)
    return answers


def faster_whisper(sound):
    from faster_whisper import decode_audio, vad

    samples = decode_audio(sound)
    spans = vad.get_speech_timestamps(samples, min_silence_duration_ms=200, speech_pad_ms=30)
    chances = vad.get_vad_model()(samples[: len(samples) // 512 * 512])
    return {"spans": [(span["start"], span["end"]) for span in spans], "chances": chances}


def piper(model):
    from piper import PiperVoice, SynthesisConfig

    chunks = PiperVoice.load(model).synthesize(" ".join(TEXTS[:2]), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {"sound": np.concatenate([chunk.audio_float_array for chunk in chunks])}


def ultralytics_settings():
    from ultralytics import settings

    settings.update(sync=False)
    return {}


def ultralytics(model, side):
    from ultralytics import ASSETS, YOLO

    [result] = YOLO(model, task="detect")(ASSETS / "zidane.jpg", imgsz=int(side), conf=0.05)
    names = [result.names[number] for number in result.boxes.cls.int().tolist()]
    return {"boxes": result.boxes.xyxy, "names": names, "scores": result.boxes.conf}


if __name__ == "__main__":
    client, output, *files = sys.argv[1:]
    answers = globals()[client](*files)
    runtimes = {"onnxruntime": "InferenceSession", "ai_edge_litert.interpreter": "Interpreter"}
    makers = {getattr(sys.modules[name], kind).__module__ for name, kind in runtimes.items() if name in sys.modules}
    np.savez(Path(output), makers=sorted(maker.partition(".")[0] for maker in makers), **answers)
