"""Checkpoints, against a forward pass that shares nothing with the product."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest
from support.checkpoints import chat_tokens, edit_json, write_checkpoint

import tensorkiln
from tensorkiln import ModelError, UnsupportedError, load_language_model
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.tasks.text.decoder import Feed, Prompt
from tensorkiln.tasks.text.paged_decoder import PagedDecoder

TOKENS = np.random.default_rng(1).integers(0, 256, 40).tolist()
ENDS = (19, 20, 21, 37, 40)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
QWEN_WINDOW = {"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 1}
CASES = {
    "tied, in shards": ({"tie_word_embeddings": True, "shards": 3, "dtype": np.float16}, {}),
    "biases": ({"attention_bias": True, "mlp_bias": True, "dtype": np.float32}, {}),
    "head_dim": ({"head_dim": 24, "num_key_value_heads": 4, "rope_theta": 500.0}, {}),
    "linear, old": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {}),
    "llama3, old": ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 300.0}, {}),
    "llama3, new": ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 300.0, **LLAMA3}}, {}),
    "qwen2, window unused": (QWEN_WINDOW | {"use_sliding_window": False}, {}),
    "qwen2, window": (QWEN_WINDOW | {"use_sliding_window": True}, {"windows": {1: 7}}),
    "qwen2, layer types": (
        QWEN_WINDOW | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
        {"windows": {0: 7}},
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": 5}, {"windows": {0: 5, 1: 5}}),
    "mistral, layer types": (
        {"model_type": "mistral", "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
        {"windows": {1: 5}},
    ),
    "smollm3": (
        {"model_type": "smollm3", "no_rope_layers": [1, 0], "rope_theta": 1e3, "tie_word_embeddings": True},
        {"unrotated": [1]},
    ),
}
COMPILED = ("biases", "qwen2, window")


def stepwise_logits(model):
    """After a prompt, two single tokens, and two more parts."""
    decoder, logits = PagedDecoder(model._model, len(TOKENS)), []
    sequence = decoder.open(Prompt(TOKENS, len(TOKENS), None, 0))
    for start, end in pairwise((0, *ENDS)):
        assert decoder.reserve(sequence, end - start)
        logits.append(decoder.run([Feed(sequence, TOKENS[start:end], 1)]).copy())
    return np.concatenate(logits)


def expected_logits(tiny, **options):
    return tiny.logits(TOKENS, **options)[np.subtract(ENDS, 1)]


@pytest.mark.parametrize(("case", "backend"), [*((c, "reference") for c in CASES), *((c, "cpu") for c in COMPILED)])
def test_float_weights(case, backend, tmp_path):
    changes, options = CASES[case]
    tiny = write_checkpoint(tmp_path, **changes)
    got = stepwise_logits(load_language_model(tmp_path, backend=backend))
    np.testing.assert_allclose(got, expected_logits(tiny, **options), atol=5e-5)


def test_the_first_context_beside_the_rope_parameters_overrides_theirs(tmp_path):
    tiny = write_checkpoint(tmp_path, rope_scaling={"rope_type": "llama3", **LLAMA3})
    inner = tiny.config["rope_scaling"] | {"original_max_position_embeddings": 16}
    edit_json(tmp_path / "config.json", rope_scaling=inner, original_max_position_embeddings=64)
    got = stepwise_logits(load_language_model(tmp_path, backend="reference"))
    np.testing.assert_allclose(got, expected_logits(tiny), atol=5e-5)


def test_a_saved_model_is_complete_and_a_second_start_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSORKILN_CACHE_BYTES")
    tiny = write_checkpoint(tmp_path / "tiny", shards=2)
    edit_json(tiny.folder / "generation_config.json", do_sample=True, temperature=2.0)
    first = load_language_model(tiny.folder, "int8")
    want = "".join(first.generate("hello", max_tokens=12, seed=3))
    with monkeypatch.context() as patched:
        patched.setattr(CpuBackend, "compile", pytest.fail)
        patched.setattr("tensorkiln.tasks.text.cached_blocks.build_program", pytest.fail)
        again = load_language_model(tiny.folder, "int8", context=100)
        assert "".join(again.generate("hello", max_tokens=12, seed=3)) == want
    again.save(tmp_path / "tiny.kiln")
    for file in tiny.folder.iterdir():
        file.unlink()
    assert "".join(load_language_model(tmp_path / "tiny.kiln").generate("hello", max_tokens=12, seed=3)) == want
    with pytest.raises(UnsupportedError, match="keeps the weights that it has"):
        load_language_model(tmp_path / "tiny.kiln", "int4")


def test_the_cache_notices_another_shard_and_another_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSORKILN_CACHE_BYTES")
    tiny = write_checkpoint(tmp_path / "tiny", shards=2, num_hidden_layers=1)
    load_language_model(tiny.folder)
    tiny.tensors["model.norm.weight"] *= -1
    tiny.write_weights(shards=2)
    np.testing.assert_allclose(stepwise_logits(load_language_model(tiny.folder)), expected_logits(tiny), atol=5e-5)
    tiny.config["rope_theta"] = 50.0
    edit_json(tiny.folder / "config.json", **tiny.config)
    np.testing.assert_allclose(stepwise_logits(load_language_model(tiny.folder)), expected_logits(tiny), atol=5e-5)


def test_a_saved_model_also_runs_as_any_other(model, tiny, tmp_path):
    model.save(tmp_path / "tiny.kiln")
    plain = tensorkiln.load(tmp_path / "tiny.kiln", backend="reference")
    feeds = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in plain.inputs}
    logits = plain.run(feeds | {"input_ids": [TOKENS], "attention_mask": [[1] * len(TOKENS)]})["logits"]
    np.testing.assert_allclose(logits[0], tiny.logits(TOKENS), atol=5e-5)


def test_files_as_editors_and_trainers_leave_them(tmp_path):
    tiny = write_checkpoint(tmp_path)
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation)
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    (tmp_path / "chat_template.jinja").write_text("{% generation %}\r\n{% endgeneration %}" + template + "\r\n")
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes())
    reply = load_language_model(tmp_path, backend="reference").generate("hello", max_tokens=4)
    assert "".join(reply) == tiny.answer(4, ("u", "hello"))
    assert reply.prompt_tokens == len(chat_tokens(("u", "hello")))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, UnsupportedError, "MambaForCausalLM"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "ramp": 2}}, UnsupportedError, "RoPE parameter 'ramp'"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, UnsupportedError, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, UnsupportedError, "both directions"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, UnsupportedError, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}, UnsupportedError, "with experts"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, UnsupportedError, "chunked_attention"),
        ({"model_type": "gpt2", "add_cross_attention": True}, UnsupportedError, "add_cross_attention"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, UnsupportedError, "RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, UnsupportedError, "each kind of layer"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, UnsupportedError, "'mish'"),
        ({"is_causal": False}, UnsupportedError, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "awq"),
        ({"num_hidden_layers": 1}, UnsupportedError, "no place: model.layers.1"),
        ({"num_hidden_layers": 3}, ModelError, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 64}, ModelError, r"gate_proj.weight has shape \(96, 64\)"),
        ({"hidden_size": "wide"}, ModelError, "config.json is malformed: .*hidden_size"),
        ({"tie_word_embeddings": "false"}, ModelError, "Expected `bool`.*tie_word_embeddings"),
        ({"num_key_value_heads": 0}, ModelError, ">= 1 .*num_key_value_heads"),
        ({"num_key_value_heads": 3}, ModelError, "cannot share 3 key heads"),
        ({"rope_scaling": {"type": "linear"}}, ModelError, "config.json lacks 'factor'"),
    ],
)
def test_a_configuration_is_refused_by_name(changes, error, message, tmp_path):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(error, match=message):
        load_language_model(tmp_path, backend="reference")


@pytest.mark.parametrize(
    ("file", "length", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", 50, "tokenizer.json is malformed"),
        ("config.json", None, "has neither config.json"),
        ("config.json", 50, "config.json is not a JSON object"),
        ("model.safetensors", None, "cannot read .*model.safetensors"),
        ("model.safetensors", 9000, "model.safetensors is not a safetensors file, or is cut short"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, length, message, tmp_path):
    path = write_checkpoint(tmp_path).folder / file
    path.write_bytes(path.read_bytes()[:length]) if length else path.unlink()
    with pytest.raises(ModelError, match=message):
        load_language_model(tmp_path, backend="reference")


def test_weights_that_are_not_numbers_give_no_text(tmp_path):
    tiny = write_checkpoint(tmp_path)
    tiny.tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    tiny.write_weights()
    with pytest.raises(ModelError, match=r"up_proj\.weight holds values that are not finite"):
        load_language_model(tmp_path, "int8", backend="reference")
    with pytest.raises(ModelError, match="a logit of nan"):
        next(load_language_model(tmp_path, backend="reference").generate("hello"))


def test_a_tokenizers_library_with_another_interface_is_named(tiny, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(UnsupportedError, match=r"not 1\.0\.1: pip install 'tokenizers<1'"):
        load_language_model(tiny.folder)


def test_a_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match=r"tokenizers: pip install 'tensorkiln\[llm\]'"):
        load_language_model(tiny.folder)
