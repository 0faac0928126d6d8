"""What sentence-transformers makes of the checkpoints of `support.encoder_cases`."""

import sentence_transformers
import torch


def load(case, folder):
    """In float32, whatever is stored."""
    kind = sentence_transformers.SentenceTransformer if case.kind == "embedder" else sentence_transformers.CrossEncoder
    return kind(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def answers(case, model):
    """As `Case.answers`. Each text goes alone, since padding moves the positions of some models."""
    if case.kind == "embedder":
        return model.encode(list(case.texts), batch_size=1, **case.options)
    return model.predict([(case.query, text) for text in case.texts], batch_size=1, **case.options)[:, None]
