"""Writes what the default tests know of the answers of sentence-transformers, and of transformers' Whisper."""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import encoder_cases, torch_encoders, torch_whisper, whisper_cases
from support.whisper import write_whisper


def rounded(array):
    return array.astype(float).round(6).tolist()


def encoder_sample(name, folder):
    case = encoder_cases.CASES[name]
    answers = torch_encoders.answers(case, torch_encoders.load(case, case.written(folder)))
    return rounded(answers[:, encoder_cases.STORED])


def whisper_sample(name, folder):
    answers = torch_whisper.answers(write_whisper(folder, **whisper_cases.CASES[name]), name)
    return answers | {"logits": rounded(answers["logits"][:, whisper_cases.STORED])}


def main():
    for module, sample in ((encoder_cases, encoder_sample), (whisper_cases, whisper_sample)):
        with tempfile.TemporaryDirectory() as temporary:
            samples = {name: sample(name, Path(temporary, name)) for name in module.CASES}
        lines = [f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in samples.items()]
        module.SAMPLES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
