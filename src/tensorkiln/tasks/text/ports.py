"""The names of a decoder's inputs, outputs and inner tensors."""

TOKENS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
"""As exporters have them."""

LENGTH, CAPACITY = "total_length", "capacity"
"""Where an export's cache is updated in place: the input that replaces the mask, and the length of a past."""

INNER_POSITIONS, INNER_LENGTHS, INNER_MIXED = "decoder.positions", "decoder.lengths", "decoder.mixed"
"""In a checkpoint's program, and so in saved files: each token's position, the length of its text, and the stream
after the last layer's attention."""
LONG_AFTER_KEY = "tensorkiln.long_after"
"""In the metadata: past so many tokens, all of a text is computed in another way."""

SEQUENCES, WANTED = "sequences", "wanted"
"""With a paged cache: each token's row of the tables, and the tokens whose logits are computed."""
LENGTHS, TABLE, POOL = "lengths", "table", "pool"
"""A dot and a number follow: `LONG_AFTER_KEY`'s for the first, and for the others the layers' window, or 0."""
