"""Each family of language models, compiled, against transformers."""

import numpy as np
import pytest
from support.families import CASES, CONVERTIBLE, PROMPT, assert_answers

import tensorkiln

pytest.importorskip("torch")
pytest.importorskip("transformers")

from support import torch_decoders


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_and_its_copy_by_transformers(case, tmp_path):
    """The copy has the newest form of configuration, and each expert's matrices apart."""
    theirs, _ = torch_decoders.write_and_load(folder := tmp_path / "model", CASES[case])
    want = torch_decoders.answers(theirs)
    assert_answers(model := tensorkiln.load_language_model(folder), want, slice(None))
    assert not model._model.fallbacks
    theirs.save_pretrained(tmp_path / "copy")
    (folder / "tokenizer.json").rename(tmp_path / "copy/tokenizer.json")
    assert_answers(tensorkiln.load_language_model(tmp_path / "copy", backend="reference"), want, slice(None))


@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_saved_model_generates_and_runs_as_any_other(case, tmp_path):
    theirs, _ = torch_decoders.write_and_load(tmp_path, CASES[case])
    tensorkiln.load_language_model(tmp_path, backend="reference").save(path := tmp_path / "model.kiln")
    saved = tensorkiln.load_language_model(path, backend="reference")
    assert_answers(saved, torch_decoders.answers(theirs), slice(None))
    plain, texts = tensorkiln.load(path), [PROMPT[:40], PROMPT[40:80]]
    want = np.stack([torch_decoders.exact_logits(theirs, text) for text in texts])
    pasts = {
        port.name: np.zeros([2, *(size if isinstance(size, int) else 0 for size in port.shape[1:])], np.float32)
        for port in plain.inputs[2:]
    }
    for start, end in ((0, 39), (39, 40)):
        feeds = {"input_ids": np.array(texts)[:, start:end], "attention_mask": np.ones((2, end), int)}
        logits, *presents = plain.run(feeds | pasts).values()
        np.testing.assert_allclose(logits, want[:, start:end], atol=1e-4)
        pasts = dict(zip(pasts, presents, strict=True))
