"""GGUF files: a language model with its settings and its tokenizer."""
