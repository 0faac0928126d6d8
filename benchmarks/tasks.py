"""Measures embedding and transcription beside their peers, from texts or a file to the answer, and prints Markdown.

docs/performance.md says what to install. The engines take turns, each in a process of its own.
"""

import argparse
import functools
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_new_process, peak_megabytes, show_table

os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
warnings.filterwarnings("ignore", ".* texts were cut")

SENTENCES, BATCHES = 2000, (1, 4, 8, 16, 32, 64)
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
Engine = Callable[[], Callable[[Any], Any]]
"""Loads a model, and returns what runs it."""


def measure(engine: Engine, warming: Any, work: Any) -> tuple[float, float, Any]:
    run = engine()
    run(warming)
    began, answer = time.perf_counter(), run(work)
    return time.perf_counter() - began, peak_megabytes(), answer


def race(engines: Mapping[str, Engine], warming: Any, work: Any, rounds: int) -> dict[str, tuple[float, float, Any]]:
    """The median seconds and peak of memory, and the answer."""
    turns = [[in_new_process(measure, each, warming, work) for each in engines.values()] for _ in range(rounds)]
    return {
        name: (*(statistics.median(turn[place][part] for turn in turns) for part in range(2)), turns[0][place][2])
        for place, name in enumerate(engines)
    }


def read_sentences(path: Path) -> list[str]:
    return re.split(r"(?<=[a-z][.?!:;]) (?=[A-Z])", " ".join(path.read_text("utf-8").split()))


def our_embedder(options: argparse.Namespace, weights: str) -> Callable[[list[str]], np.ndarray]:
    import tensorkiln

    return tensorkiln.load_embedder(options.model, weights, threads=options.threads, target=options.target).embed


def sentence_transformers(options: argparse.Namespace) -> Callable[[list[str]], np.ndarray]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options.threads)
    return SentenceTransformer(options.model, device="cpu", model_kwargs={"dtype": torch.float32}).encode


def onnx_runtime(options: argparse.Namespace, batch: int) -> Callable[[list[str]], np.ndarray]:
    """For a model that takes the normalised mean of its first 256 tokens. Batches are sorted by length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    (settings := onnxruntime.SessionOptions()).intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(hf_hub_download(options.export, "onnx/model.onnx"), settings)
    (tokenizer := Tokenizer.from_file(hf_hub_download(options.export, "tokenizer.json"))).no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> np.ndarray:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([len(each) for each in tokens]), []
        for start in range(0, len(order), batch):
            lengths = np.array([len(tokens[place]) for place in order[start : start + batch]])
            mask = np.arange(lengths[-1]) < lengths[:, None]
            (ids := np.zeros(mask.shape, np.int64))[mask] = np.concatenate(
                [tokens[at] for at in order[start : start + batch]]
            )
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
            sums.append((mask[:, None].astype(np.float32) @ session.run(None, feeds)[0])[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def embed(options: argparse.Namespace) -> None:
    """The first 2,000 sentences of a text."""
    texts = read_sentences(options.text)[:SENTENCES]
    engines: dict[str, Engine] = {"sentence-transformers": functools.partial(sentence_transformers, options)}
    if options.export:
        trials = {
            f"ONNX Runtime, batches of {size}": functools.partial(onnx_runtime, options, size) for size in BATCHES
        }
        times = race(trials, texts[:64], texts, 1)
        engines[best] = trials[best := min(times, key=lambda name: times[name][0])]
    peers = list(engines)
    for weights in ("f32", "int8"):
        engines[f"tensorkiln, {weights}"] = functools.partial(our_embedder, options, weights)
        in_new_process(measure, engines[f"tensorkiln, {weights}"], texts[:1], texts[:1])  # fills the cache
    results = race(engines, texts[:64], texts, options.rounds)
    right, words = results[peers[0]][2], [len(text.split()) for text in texts]
    print(f"{len(texts):,} sentences of {min(words)} to {max(words)} words, {statistics.mean(words):.0f} on average\n")

    def row(name: str, seconds: float, peak: float, vectors: np.ndarray) -> list[str]:
        cosines = (vectors * right).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(right, axis=1)
        leads = [f"{results[peer][0] / seconds:.2f}" for peer in peers]
        errors = f"{abs(vectors - right).max():.0e}", f"{cosines.mean():.4f}; {cosines.min():.4f}"
        return [name, f"{seconds:.2f}", *leads, f"{peak:,.0f}", *errors]

    leads = [f"Lead over {peer.partition(',')[0]}" for peer in peers]
    heading = "Engine", "Seconds", *leads, "Peak MB", "Largest difference", "Cosine: mean; least"
    show_table(heading, (row(name, *result) for name, result in results.items()))


def our_transcriber(options: argparse.Namespace, weights: str) -> Callable[[Path], str]:
    import tensorkiln

    model = tensorkiln.load_transcriber(options.model, weights, threads=options.threads, target=options.target)
    return lambda path: model.transcribe(path).text


def faster_whisper(options: argparse.Namespace, folder: str, weights: str) -> Callable[[Path], str]:
    """Greedy, as we are. Its default, a beam of five, is slower."""
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, "cpu", compute_type=weights.replace("f32", "float32"), cpu_threads=options.threads)
    return lambda path: "".join(segment.text for segment in model.transcribe(str(path), beam_size=1, best_of=1)[0])


def convert_for_faster_whisper(model: str, folder: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(folder, force=True)


def word_errors(said: str, heard: str) -> tuple[int, int]:
    """Levenshtein's distance, without case and punctuation, and the number of words."""
    right, found = (np.array(re.findall(r"\w+", text.lower().replace("'", ""))) for text in (said, heard))
    row = steps = np.arange(len(found) + 1)
    for word in right:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (found != word))]
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1]), len(right)


def transcribe(options: argparse.Namespace) -> None:
    """Sound files, each with what is said in it in a .txt file of its name."""

    def rows(folder: str) -> Any:
        for weights in ("f32", "int8"):
            engines: dict[str, Engine] = {"ours": functools.partial(our_transcriber, options, weights)}
            engines["theirs"] = functools.partial(faster_whisper, options, folder, weights)
            in_new_process(measure, engines["ours"], *[options.sounds[0]] * 2)  # fills the cache
            for path in options.sounds:
                ours, theirs = race(engines, options.sounds[0], path, options.rounds).values()
                said = path.with_suffix(".txt").read_text("utf-8")
                (own, words), (other, _) = word_errors(said, ours[2]), word_errors(said, theirs[2])
                times = f"{ours[0]:.3g} / {theirs[0]:.3g}", f"{theirs[0] / ours[0]:.2f}"
                yield path.name, weights, *times, f"{own} / {other} of {words:,}", f"{ours[1]:,.0f} / {theirs[1]:,.0f}"

    with tempfile.TemporaryDirectory() as folder:
        in_new_process(convert_for_faster_whisper, options.model, folder)
        print("Each pair is tensorkiln / faster-whisper\n")
        show_table(("Sound", "Weights", "Seconds", "Lead", "Word errors", "Peak MB"), rows(folder))


def speak(options: argparse.Namespace) -> None:
    """Reads aloud those of a text's sentences that are plain words, and writes them beside the sound."""
    import soundfile
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    voice = PiperVoice.load(*(hf_hub_download(VOICE[0], VOICE[1] + suffix) for suffix in ("", ".json")))
    said, rate = [], voice.config.sample_rate
    with soundfile.SoundFile(options.sound, "w", rate, 1) as file:
        for sentence in read_sentences(options.text):
            if re.fullmatch(r"([A-Za-z][a-z]*[,;]? ){4,60}[a-z]+\.", sentence) and file.frames < options.seconds * rate:
                said.append(sentence)
                for part in voice.synthesize(sentence):
                    file.write(np.pad(part.audio_float_array, (0, rate // 4)))
    options.sound.with_suffix(".txt").write_text("\n".join(said), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts, own = parser.add_subparsers(required=True), {}
    for part in (embed, transcribe, speak):
        own[part] = parts.add_parser(part.__name__, help=part.__doc__)
        own[part].set_defaults(part=part)
    for part, model in ((embed, "sentence-transformers/all-MiniLM-L6-v2"), (transcribe, "openai/whisper-tiny")):
        own[part].add_argument("--model", default=model)
        own[part].add_argument("--threads", type=int, default=2)
        own[part].add_argument("--rounds", type=int, default=3)
        own[part].add_argument("--target", help="for tensorkiln, such as avx2")
    for part in (embed, speak):
        own[part].add_argument("text", type=Path)
    own[embed].add_argument("--export", default="Xenova/all-MiniLM-L6-v2", help="for ONNX Runtime; empty for none")
    own[transcribe].add_argument("sounds", type=Path, nargs="+", help="the first also warms the engines up")
    own[speak].add_argument("sound", type=Path)
    own[speak].add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    options.part(options)


if __name__ == "__main__":
    main()
