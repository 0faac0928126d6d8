"""Prints what is said in a sound file, each phrase with the second at which it begins.

pip install '.[llm]'
python examples/transcribe.py speech.wav
"""

import sys

import tensorkiln

[file] = sys.argv[1:] if len(sys.argv) == 2 else sys.exit(__doc__)
for segment in tensorkiln.load_transcriber("openai/whisper-tiny").stream(file):
    print(f"{segment.start:7.1f}  {segment.text}")
