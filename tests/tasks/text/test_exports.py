"""Language models that are ONNX exports."""

import numpy as np
import pytest
from support.checkpoints import edit_json
from support.onnx_decoders import FUSED, PLAIN, SIZE, expected, write_export

import tensorkiln
from tensorkiln import ModelError, UnsupportedError, load_language_model
from tensorkiln.tasks.text.ports import CAPACITY


@pytest.mark.parametrize("body", [FUSED, PLAIN], ids=["in place", "growing"])
def test_an_export_generates_and_keeps_its_cache(body, tmp_path):
    write_export(tmp_path, body)
    model = load_language_model(tmp_path)
    assert any(CAPACITY in port.shape for port in model._model.inputs) == (body is FUSED)
    for text, cached in (("ab" * 150, 0), ("abc", 5)):
        reply = model.generate(text, max_tokens=10)
        assert ("".join(reply), reply.cached_tokens) == (expected(text, 10), cached)
    replies = [model.generate(text, max_tokens=10, logprobs=True) for text in ("ab" * 150, "left", "right")]
    assert list(map("".join, zip(*zip(*replies, strict=True), strict=True))) == [
        expected(text, 10) for text in ("ab" * 150, "left", "right")
    ]
    assert replies[0].cached_tokens == replies[0].prompt_tokens - 1
    scored = model.generate(replies[1].prompt + replies[1].tokens, raw=True, max_tokens=0, prompt_logprobs=True)
    assert not "".join(scored)
    got, want = ([each.logprob for each in listed] for listed in (scored.prompt_logprobs[-10:], replies[1].logprobs))
    np.testing.assert_allclose(got, want, atol=5e-5)
    assert len(model._model.loaded) == 1


def test_a_genai_folder_names_its_file_and_settings(tmp_path):
    write_export(tmp_path, FUSED, "other.onnx")
    (tmp_path / "config.json").unlink()
    settings = {"context_length": 50, "eos_token_id": [257], "decoder": {"filename": "other.onnx", "head_size": SIZE}}
    edit_json(tmp_path / "genai_config.json", model=settings, search={"do_sample": False, "top_k": 50})
    load_language_model(tmp_path, backend="reference").save(tmp_path / "saved.kiln")
    for source in (tmp_path, tmp_path / "other.onnx", tmp_path / "saved.kiln"):
        model = load_language_model(source, backend="reference")
        assert (model.context, "".join(model.generate("hi", max_tokens=5))) == (50, expected("hi", 5))


def test_a_file_in_an_onnx_folder_takes_the_tokenizer_above(tmp_path):
    write_export(tmp_path, PLAIN, "onnx/model_q4.onnx")
    model = load_language_model(tmp_path / "onnx/model_q4.onnx", backend="reference")
    assert "".join(model.generate("hi", max_tokens=5)) == expected("hi", 5)


def test_another_interface_is_refused(tmp_path):
    write_export(tmp_path, PLAIN, extra=", bool[1] use_cache_branch")
    with pytest.raises(UnsupportedError, match="has the input 'use_cache_branch'"):
        load_language_model(tmp_path)


def test_a_kiln_file_of_the_network_alone_says_what_it_lacks(tmp_path):
    write_export(tmp_path, PLAIN)
    tensorkiln.load(tmp_path / "model.onnx", backend="reference").save(tmp_path / "bare.kiln")
    with pytest.raises(ModelError, match="holds no tokenizer"):
        load_language_model(tmp_path / "bare.kiln")
