"""Embedders and rerankers, compiled, against sentence-transformers."""

import numpy as np
import pytest
from support.encoder_cases import CASES, POOLINGS
from support.encoders import FAMILIES

torch = pytest.importorskip("torch")
pytest.importorskip("sentence_transformers")

from support import torch_encoders  # noqa: E402

PLAIN = [f"{family} {verb}" for family in FAMILIES for verb in ("embeds", "reranks")]


def assert_alike(case, ours, theirs):
    want = torch_encoders.answers(case, theirs)
    assert np.ptp(want, axis=0).max() > 1e-3, "the texts must be told apart"
    np.testing.assert_allclose(case.answers(ours), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", CASES | POOLINGS)
def test_a_checkpoint_and_its_copy_by_sentence_transformers(name, tmp_path):
    """The copy has the newest form of each file."""
    case = (CASES | POOLINGS)[name]
    theirs = torch_encoders.load(case, folder := case.written(tmp_path / "model"))
    theirs.save(str(tmp_path / "copy"), create_model_card=False)
    assert_alike(case, ours := case.load(folder), theirs)
    assert not ours.passes._model.fallbacks
    assert_alike(case, case.load(tmp_path / "copy", backend="reference"), theirs)


class Exported(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), use_cache=False)[0]


def export(case, theirs, path):
    """With the names and open axes that Optimum gives."""
    model = theirs[0].auto_model
    model.set_attn_implementation("eager")
    inputs = dict(theirs.tokenizer(["the cat is here", "a"], padding=True, return_tensors="pt"))
    has_states = theirs[0].transformer_task == "feature-extraction"
    path.parent.mkdir(exist_ok=True)
    torch.onnx.export(
        Exported(model, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["last_hidden_state" if has_states else "logits"],
        dynamic_axes={name: {0: "batch_size", 1: "sequence_length"} for name in inputs},
        dynamo=False,
    )


@pytest.mark.parametrize("name", [*PLAIN, "all poolings, without the prompt", "dense layers", "Qwen3-Reranker"])
def test_an_export_in_place_of_the_weights(name, tmp_path):
    theirs = torch_encoders.load(case := CASES[name], case.written(tmp_path))
    export(case, torch_encoders.load(case, tmp_path), tmp_path / "onnx/model.onnx")
    (tmp_path / "model.safetensors").rename(tmp_path / "unused")
    assert_alike(case, case.load(tmp_path), theirs)
