"""Finds the lines of a text file that are nearest in meaning to a query.

pip install 'tokenizers<1'
python examples/search_sentences.py notes.txt "what do kittens eat?"
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", type=Path)
parser.add_argument("query")
arguments = parser.parse_args()

model = tensorkiln.load(f"hf://{REPOSITORY}/onnx/model.onnx")  # compiled once, for every batch size and length
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
tokenizer.enable_truncation(256)


def embed(sentences):
    """Unit vectors: the mean over each sentence's tokens."""
    encodings = tokenizer.encode_batch(sentences)
    tokens, mask = np.array([(item.ids, item.attention_mask) for item in encodings], np.int64).swapaxes(0, 1)
    outputs = model.run({"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)})
    sums = (outputs["last_hidden_state"] * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


lines = [line for line in arguments.file.read_text("utf-8-sig").splitlines() if line.strip()]
if not lines:
    parser.error(f"{arguments.file} is empty")
vectors = np.concatenate([embed(lines[start : start + 32]) for start in range(0, len(lines), 32)])
similarities = vectors @ embed([arguments.query])[0]
for at in np.argsort(-similarities)[:5]:
    print(f"{similarities[at]:.2f}  {lines[at]}")
