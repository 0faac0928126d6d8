"""The names of a transcriber's inputs and outputs, which saved files keep, and the sound that it takes."""

RATE, FRAME, HOP = 16_000, 400, 160
"""Samples a second, in a frame of the spectrogram, and from one frame to the next."""
TICK = 2 * HOP
"""The samples from one of the encoder's positions, or one timestamp, to the next."""

SAMPLES, TOKENS, POSITIONS, LOGITS = "samples", "input_ids", "position_ids", "logits"
"""The logits are those of the last token."""
HEARD, SAID = "heard", "said"
"""The pools of the keys and values of the sound, and of the text. A dot and the layer follow."""
WRITTEN = "written "
"""Goes before a pool's name, for the output that it becomes."""
