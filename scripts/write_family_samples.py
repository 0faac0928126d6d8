"""Writes what the default tests know of transformers' answers, and of the keys that llama.cpp's converter writes."""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import families, torch_decoders
from support.checkpoints import edit_json
from support.gguf_files import converted_weights


def converted_keys(folder, architecture, config, shapes):
    """Checks the tests' own arrangement of the tensors too. The converter knows only published tokenizers."""
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    edit_json(folder / "config.json", architectures=[architecture])
    kind, path = conversion.get_model_class(architecture), folder / "model.gguf"
    with mock.patch.object(kind, "set_vocab"):
        kind(folder, gguf.LlamaFileType.ALL_F32, path).write()
    file = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in file.fields.items()}
    ours = converted_weights(config, keys, shapes)
    for tensor in file.tensors:
        np.testing.assert_allclose(ours.pop(tensor.name), tensor.data, 1e-6, err_msg=tensor.name, strict=True)
    assert not ours, list(ours)
    return {name: keys[name] for name in keys if name.startswith((keys["general.architecture"], "general.arch"))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    options, lines = parser.parse_args(), []
    sys.path[:0] = str(options.llama_cpp), str(options.llama_cpp / "gguf-py")
    with tempfile.TemporaryDirectory() as temporary:
        for case, config in families.CASES.items():
            model, shapes = torch_decoders.write_and_load(folder := Path(temporary, case), config)
            answers = torch_decoders.answers(model)
            answers["prompt"] = answers["prompt"][families.SCORED]
            sample = {name: [round(number, 5) for number in each] for name, each in answers.items()}
            if case in families.CONVERTIBLE:
                model.save_pretrained(folder / "saved")
                (folder / "saved/model.safetensors").replace(folder / "model.safetensors")  # with each expert apart
                sample["keys"] = converted_keys(folder, type(model).__name__, config, shapes)
            lines.append(f"{json.dumps(case)}:{json.dumps(sample | {'shapes': shapes}, separators=(',', ':'))}")
    families.SAMPLES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
