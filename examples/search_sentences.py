"""Finds the lines of a text file that are nearest in meaning to a query.

pip install '.[llm]'
python examples/search_sentences.py notes.txt "what do kittens eat?"
"""

import sys
from pathlib import Path

import tensorkiln

file, query = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
lines = [line for line in Path(file).read_text("utf-8-sig").splitlines() if line.strip()]
embedder = tensorkiln.load_embedder("sentence-transformers/all-MiniLM-L6-v2")
similarities = embedder.embed(lines) @ embedder.embed(query)  # this model gives unit vectors
for at in (-similarities).argsort()[:5]:
    print(f"{similarities[at]:.2f}  {lines[at]}")
