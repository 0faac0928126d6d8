"""What a checkpoint's files decide, against the recorded answers of sentence-transformers, and what is refused."""

import json
import re

import numpy as np
import pytest
from support.checkpoints import write_checkpoint
from support.encoder_cases import CASES, CHAT_TEMPLATE, assert_as_recorded, dense, editing, removing, templated
from support.encoders import WIDTH, write_embedder, write_reranker, write_transformer
from support.hub import OLD, stand_in_hub
from support.processes import run_script
from support.whisper import write_whisper

import tensorkiln
from tensorkiln import ModelError, UnsupportedError
from tensorkiln.tasks.kinds import kind_of

TRANSFORMER, POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
SETTINGS = "config_sentence_transformers.json"


@pytest.mark.parametrize("name", CASES)
def test_the_answers_of_sentence_transformers(name, tmp_path):
    assert_as_recorded(name, CASES[name].load(CASES[name].written(tmp_path), backend="reference"))


@pytest.mark.parametrize(
    "name", ["all poolings, without the prompt", "a tokenizer that cuts the start", "Qwen3-Reranker"]
)
def test_a_saved_file_needs_nothing_else(name, tmp_path):
    case, path = CASES[name], tmp_path / "model.kiln"
    case.load(folder := case.written(tmp_path / "model"), backend="reference").save(path)
    folder.rename(tmp_path / "gone")
    assert kind_of(str(path)) == case.kind
    assert_as_recorded(name, case.load(path, backend="reference"))


def test_int8_weights_are_close_and_smaller_and_are_saved_as_they_are(folder, embedder, tmp_path):
    case, path = CASES["bert embeds"], tmp_path / "int8.kiln"
    (rounded := tensorkiln.load_embedder(folder, "int8", backend="reference")).save(path)
    got, want = case.answers(rounded), case.answers(embedder)
    assert (got * want).sum(1).min() > 0.999 and abs(got - want).max() > 1e-4
    np.testing.assert_array_equal(case.answers(tensorkiln.load_embedder(path, backend="reference")), got)
    embedder.save(tmp_path / "f32.kiln")
    assert path.stat().st_size < 0.7 * (tmp_path / "f32.kiln").stat().st_size
    for options, words in (({"weights": "f32"}, "keeps the weights"), ({"pooling": "cls"}, "another pooling")):
        with pytest.raises(UnsupportedError, match=words):
            tensorkiln.load_embedder(path, **options)


def test_a_warm_start_imports_no_compiler(folder, embedder, caches, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(caches / "fixtures"))
    script = """
        import sys, tensorkiln
        print(tensorkiln.load_embedder(sys.argv[1], threads=2).embed("the cat").tolist())
        assert not {"tensorkiln.backends.cpu.compiler", "tensorkiln.builder", "onnx"} & sys.modules.keys()
    """
    assert json.loads(run_script(script, folder)) == embedder.embed("the cat").tolist()


def test_a_name_on_the_hub_brings_the_files_of_every_module(tmp_path, monkeypatch):
    folder = CASES["dense layers"].written(tmp_path / "model")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    with stand_in_hub({OLD: files}, tmp_path, monkeypatch):
        assert_as_recorded("dense layers", tensorkiln.load_embedder("owner/repo", backend="reference"))


def test_pooling_may_be_chosen_and_a_guess_is_announced(tmp_path):
    write_transformer(tmp_path, "bert", "Model")
    assert_as_recorded("cls", tensorkiln.load_embedder(tmp_path, pooling="cls", backend="reference"))
    with pytest.warns(UserWarning, match="no modules.json .* their mean"):
        tensorkiln.load_embedder(tmp_path, backend="reference")
    write_embedder(tmp_path, steps=())
    assert_as_recorded("cls", tensorkiln.load_embedder(tmp_path, pooling="cls", backend="reference"))


def module(place, **changes):
    def edit(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[place] |= changes
        (folder / "modules.json").write_text(json.dumps(modules))

    return edit


def config(**changes):
    return editing("config.json", **changes)


def rewritten(family="bert", **options):
    return lambda folder: write_embedder(folder, family, **options)


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
UNSUPPORTED = {
    "model_type 'albert'": config(model_type="albert"),
    "auto_map": config(auto_map={"AutoModel": "own.Model"}),
    "quantiz|quantis": config(quantization_config={"quant_method": "bitsandbytes"}),
    "relative_key": config(position_embedding_type="relative_key"),
    "set to decode": config(is_decoder=True),
    "mish": config(hidden_act="mish"),
    "no place: encoder.layer.1": config(num_hidden_layers=1),
    "is_causal": rewritten("modernbert", is_causal=True),
    "both directions": rewritten("qwen3", is_causal=False),
    "pickle": as_pickle,
    "type SparseEncoder": editing(SETTINGS, model_type="SparseEncoder"),
    "own code": module(2, type="custom.Normalize"),
    "module WeightedLayerPooling": module(2, type="sentence_transformers.models.WeightedLayerPooling"),
    "begins with the module StaticEmbedding": module(0, type="sentence_transformers.models.StaticEmbedding"),
    "followed by Normalize, Normalize": module(1, type="sentence_transformers.models.Normalize", path="2_Normalize"),
    "activation torch.nn.Softplus": rewritten(steps=[dense(activation="Softplus")]),
    "followed by Pooling, Dense": rewritten(steps=[dense(module_output_name="scores")]),
    "setting query_length": editing(TRANSFORMER, query_length=8),
    "setting tokenizer_args": editing(TRANSFORMER, tokenizer_args={"do_lower_case": False}),
    "setting temperature": editing(POOLING, temperature=2),
    "pooler_output": editing(TRANSFORMER, modality_config=POOLER),
    "processing_kwargs for text": editing(TRANSFORMER, processing_kwargs={"text": {"max_length": 8}}),
    "max_length": editing(TRANSFORMER, processing_kwargs={"chat_template": {"max_length": 8}}),
}
MALFORMED = {
    "tokenizer.json is missing": removing("tokenizer.json"),
    "model.safetensors": removing("model.safetensors"),
    "1_Pooling/config.json is missing": removing(POOLING),
    "median": editing(POOLING, pooling_mode="median"),
    "outside its folder": module(1, path="../1_Pooling"),
    "modules.json is malformed": lambda folder: (folder / "modules.json").write_text("[{"),
    "heads cannot share": config(num_attention_heads=5),
    "configuration implies": config(intermediate_size=48),
    "lacks the tensor encoder.layer.2": config(num_hidden_layers=3),
    "lacks 'query'": editing(SETTINGS, default_prompt_name="query"),
    "Dense": rewritten(steps=[dense(WIDTH + 1)]),
}


@pytest.mark.parametrize("words", UNSUPPORTED | MALFORMED)
def test_an_embedder_that_is_not_understood_is_refused(words, tmp_path):
    (UNSUPPORTED | MALFORMED)[words](write_embedder(folder := tmp_path / "model"))
    with pytest.raises(UnsupportedError if words in UNSUPPORTED else ModelError) as refusal:
        tensorkiln.load_embedder(folder, backend="reference")
    assert re.search(words, str(refusal.value).replace(str(tmp_path), ""))


def test_what_cannot_rerank_is_refused(tmp_path):
    causal = write_transformer(tmp_path / "causal", "qwen3", "ForCausalLM")
    templated(CHAT_TEMPLATE)(chat := write_transformer(tmp_path / "chat", "qwen3", "ForCausalLM"))
    templated(CHAT_TEMPLATE)(classifier := write_reranker(tmp_path / "classifier", "qwen3"))
    for folder, words in [
        (write_reranker(tmp_path / "labels", id2label={"0": "bad", "1": "good"}), "classifier of 2 labels"),
        (write_reranker(tmp_path / "own", sbert_ce_default_activation_function="own.Step"), "activation own.Step"),
        (causal, "lacks the chat template"),
        (chat, "roles query and document"),
        (classifier, "roles query and document"),
    ]:
        with pytest.raises((ModelError, UnsupportedError), match=words):
            tensorkiln.load_reranker(folder, backend="reference")
    with pytest.raises(UnsupportedError, match="give pooling='lasttoken'"):
        tensorkiln.load_embedder(causal)


def test_options_that_do_not_exist_are_refused(folder):
    for options, words in (({"weights": "int4"}, "'f32', 'int8'"), ({"pooling": "sum"}, "'cls', 'max'")):
        with pytest.raises(UnsupportedError, match=words):
            tensorkiln.load_embedder(folder, **options)
    with pytest.raises(UnsupportedError, match="by its folder"):
        tensorkiln.load_embedder(folder / "model.safetensors")


def test_a_model_of_another_kind_names_the_function_that_loads_it(folder, embedder, reranker, tmp_path):
    embedder.save(tmp_path / "embedder.kiln"), reranker.save(tmp_path / "reranker.kiln")
    sources = {
        "embedder": [folder, tmp_path / "embedder.kiln"],
        "reranker": [write_reranker(tmp_path / "reranker"), tmp_path / "reranker.kiln"],
        "transcriber": [write_whisper(tmp_path / "whisper")],
        "language_model": [write_checkpoint(tmp_path / "llama").folder],
    }
    for kind, paths in sources.items():
        for path in paths:
            assert kind_of(str(path)) == kind
            for other in sources.keys() - {kind}:
                with pytest.raises(UnsupportedError, match=f"use `tensorkiln.load_{kind}`"):
                    getattr(tensorkiln, f"load_{other}")(path)
