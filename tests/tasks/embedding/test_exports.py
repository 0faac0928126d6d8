"""ONNX exports in a checkpoint's folder."""

import shutil

import numpy as np
import onnx
import pytest
from support.checkpoints import edit_json
from support.encoders import WIDTH, write_embedder, write_reranker
from tokenizers import Tokenizer

import tensorkiln
from tensorkiln import UnsupportedError

TEXTS = ["the cat", "a", "", "b c", "what is it"]
WORDS, TYPES = (np.random.default_rng(rows).normal(size=(rows, WIDTH)).astype(np.float32) for rows in (300, 2))
GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
encoder (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids) => (float[?, ?, ?] OUTPUT)
    <int64[1] one = {1}, int64[1] two = {2}> {
    words = Gather(word_table, input_ids)
    types = Gather(type_table, token_type_ids)
    x = Add(words, types)
    seen = Cast<to=1>(attention_mask)
    rows = Unsqueeze(seen, one)
    context = MatMul(rows, x)
    states = Add(x, context)
    OUTPUT = Identity(states)
}"""
QUANTIZED = "bytes, scale, zero = DynamicQuantizeLinear(states)\nOUTPUT = DequantizeLinear(bytes, scale, zero)"
SCORED = "sums = ReduceMean<axes=[1], keepdims=0>(states)\nlogits = ReduceMean<axes=[1]>(sums)"


def write_export(folder, file="onnx/model.onnx", changes=(), output="last_hidden_state"):
    """It takes the place of the weights. `changes` are replacements in its text."""
    text = GRAPH
    for old, new in dict(changes).items():
        text = text.replace(old, new)
    model = onnx.parser.parse_model(text.replace("OUTPUT", output))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (WORDS, TYPES), ("word_table", "type_table")))
    (folder / file).parent.mkdir(exist_ok=True)
    onnx.save(model, folder / file)
    (folder / "model.safetensors").unlink()
    return folder / file


def states(folder, *texts):
    encoding = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(*texts)
    x = WORDS[encoding.ids] + TYPES[encoding.type_ids]
    return x + x.sum(0)


def assert_first_tokens(source, folder):
    model = tensorkiln.load_embedder(source, backend="reference")
    np.testing.assert_allclose(model.embed(TEXTS), [states(folder, text)[0] for text in TEXTS], atol=1e-5)
    return model


@pytest.fixture
def checkpoint(tmp_path):
    return write_embedder(tmp_path / "model", pooling="cls", steps=())


@pytest.mark.parametrize(
    ("file", "output"), [("model.onnx", "token_embeddings"), ("onnx/model.onnx", "last_hidden_state")]
)
def test_an_export_is_found_and_pooled_as_the_folder_says(file, output, checkpoint, tmp_path):
    path = write_export(checkpoint, file, output=output)
    assert_first_tokens(checkpoint, checkpoint)
    assert_first_tokens(path, checkpoint).save(tmp_path / "saved.kiln")
    assert_first_tokens(tmp_path / "saved.kiln", checkpoint)


def test_copies_of_the_tokenizer_beside_an_export_do_not_hide_the_pooling(checkpoint):
    path = write_export(checkpoint)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint / file, path.parent)
    assert_first_tokens(path, checkpoint)
    assert_first_tokens(path.parent, checkpoint)


@pytest.mark.parametrize(
    "config", [{"model_type": "new"}, {"auto_map": {"AutoModel": "own.Model"}}, {"position_embedding_type": "alibi"}]
)
def test_an_export_stands_in_for_weights_that_are_not_supported(config, checkpoint):
    write_export(checkpoint)
    edit_json(write_embedder(checkpoint, pooling="cls", steps=()) / "config.json", **config)
    assert_first_tokens(checkpoint, checkpoint)


def test_a_text_is_not_quantised_by_its_neighbours_scale(checkpoint):
    write_export(checkpoint, changes={"OUTPUT = Identity(states)": QUANTIZED})
    model = tensorkiln.load_embedder(checkpoint, backend="reference")
    np.testing.assert_array_equal(model.embed(TEXTS), [model.embed(text) for text in TEXTS])
    np.testing.assert_allclose(model.embed(TEXTS), [states(checkpoint, text)[0] for text in TEXTS], atol=0.2)


@pytest.mark.parametrize(("model_type", "tokenizer"), [("bert", "Bert"), ("deberta-v2", "DebertaV2"), ("ernie", None)])
def test_a_reranker_is_told_which_text_a_token_is_of(model_type, tokenizer, tmp_path):
    write_reranker(tmp_path, sbert_ce_default_activation_function="torch.nn.Identity")
    edit_json(tmp_path / "config.json", model_type=model_type)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=tokenizer and f"{tokenizer}Tokenizer")
    write_export(tmp_path, changes={"OUTPUT = Identity(states)": SCORED, "?, ?, ?": "b, 1"}, output="logits")
    scores = tensorkiln.load_reranker(tmp_path, backend="reference").score("a query", TEXTS)
    np.testing.assert_allclose(scores, [states(tmp_path, "a query", text).mean() for text in TEXTS], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"OUTPUT": "pooled"}, "no output last_hidden_state"),
        ({"token_type_ids": "task_id"}, "input 'task_id'"),
        ({"[b, n]": "[b, 8]"}, "of any length"),
        ({"input_ids": "x0"}, "needs an input input_ids"),
    ],
)
def test_an_export_with_other_inputs_or_outputs_is_refused(changes, words, checkpoint):
    with pytest.raises(UnsupportedError, match=words):
        tensorkiln.load_embedder(write_export(checkpoint, changes=changes), backend="reference")


def test_an_export_keeps_its_weights(checkpoint):
    with pytest.raises(UnsupportedError, match="keeps the weights"):
        tensorkiln.load_embedder(write_export(checkpoint), "int8")
