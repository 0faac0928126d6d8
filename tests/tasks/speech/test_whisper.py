"""Whisper's checkpoints, against the recorded answers of transformers, and a loaded transcriber."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import byte_tokenizer, edit_json
from support.processes import run_script
from support.whisper import LANGUAGES, RATE, babble, special_tokens, write_whisper
from support.whisper_cases import CASES, SOUND, STORED, assert_answers, logits_of_pieces, sample

import tensorkiln
from tensorkiln import InputError, ModelError, UnsupportedError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(folder):
    return tensorkiln.load_transcriber(folder)


def test_the_compiled_model_and_its_saved_file_give_the_answers_of_transformers(model, tmp_path):
    assert_answers(model, "multilingual", sample("multilingual"))
    assert model.languages == LANGUAGES
    model.save(path := tmp_path / "whisper.kiln")
    saved = tensorkiln.load_transcriber(path, backend="reference")
    want = bytes(sample("multilingual")["tokens"]["untimed"]).decode().strip()
    for each in (model, saved):
        transcript = each.transcribe(SOUND, RATE, timestamps=False)
        assert (transcript.text, transcript.language) == (want, sample("multilingual")["language"])
    with pytest.raises(UnsupportedError, match="keeps the weights"):
        tensorkiln.load_transcriber(path, "int8")


@pytest.mark.parametrize("case", ["English only", "turbo"])
def test_other_shapes(case, tmp_path):
    model = tensorkiln.load_transcriber(write_whisper(tmp_path, **CASES[case]), backend="reference")
    assert_answers(model, case, sample(case))


def test_int8_weights_are_close(folder):
    rounded = tensorkiln.load_transcriber(folder, "int8", backend="reference")
    with rounded._session() as session:
        session.listen(SOUND, None)
        errors = logits_of_pieces(session)[:, STORED] - sample("multilingual")["logits"]
    assert 1e-4 < abs(errors).max() < 0.05 * np.ptp(sample("multilingual")["logits"])


def test_threads_share_a_model_and_no_sound_leaves_a_trace(model):
    def transcribe(seconds):
        return model.transcribe(babble(seconds, pitch=100 * seconds), RATE, timestamps=False)

    alone = list(map(transcribe, range(1, 7)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(transcribe, range(6, 0, -1))) == alone[::-1]


def test_a_warm_start_imports_no_compiler(folder, model, caches, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(caches / "fixtures"))
    script = """
        import sys, tensorkiln
        from support.whisper_cases import SOUND
        print(tensorkiln.load_transcriber(sys.argv[1]).transcribe(SOUND, 16_000).text)
        assert not {"tensorkiln.backends.cpu.compiler", "tensorkiln.builder", "onnx"} & sys.modules.keys()
    """
    assert run_script(script, folder).strip() == model.transcribe(SOUND, RATE).text != ""


def test_a_language_has_several_names(model):
    assert {model.request(name).language for name in ("fr", "French", "fr-CA", "<|fr|>")} == {"fr"}
    assert model.request().language is model.request("auto").language is None


def test_a_fine_tuned_model_keeps_its_language_and_task(tmp_path):
    forced = [[1, special_tokens()["fr"]], [2, special_tokens()["translate"]]]
    edit_json(write_whisper(tmp_path) / "generation_config.json", forced_decoder_ids=forced)
    model = tensorkiln.load_transcriber(tmp_path, backend="reference")
    assert (model.request().language, model.request().task) == ("fr", "translate")
    assert (model.request("de").language, model.request(task="transcribe").task) == ("de", "transcribe")


def test_a_prompt_keeps_its_end_and_stays_text(model):
    assert bytes(model.request(prompt="x" * 10_000 + "<|endoftext|>").prompt[1:]) == b"xx<|endoftext|>"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"language": "Klingon"}, "not one of the model's: de, en, fr"),
        ({"language": 3}, "language 3"),
        ({"task": "summarise"}, "'transcribe' or 'translate'"),
        ({"prompt": ["a"]}, "type list"),
        ({"temperature": float("nan")}, "from 0 to 2"),
    ],
)
def test_bad_options_are_named(options, words, model):
    with pytest.raises(InputError, match=words):
        model.stream(SOUND, RATE, **options)


def test_an_english_model_takes_no_other_language(tmp_path):
    model = tensorkiln.load_transcriber(write_whisper(tmp_path, is_multilingual=False), backend="reference")
    for options, words in (({"language": "de"}, "model's: en$"), ({"task": "translate"}, "only English")):
        with pytest.raises(InputError, match=words):
            model.transcribe(SOUND, RATE, **options)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "wav2vec2"}, "not a Whisper checkpoint"),
        ("config.json", {"scale_embedding": True}, "scale_embedding"),
        ("config.json", {"decoder_attention_heads": 5}, "heads cannot share"),
        ("config.json", {"decoder_layers": 1}, "no place: model.decoder.layers.1"),
        ("preprocessor_config.json", {"hop_length": 320}, "hop_length 320"),
        ("preprocessor_config.json", {"feature_size": 128}, "feature_size 128"),
        ("generation_config.json", {"suppress_tokens": "all"}, "generation_config.json is malformed"),
        ("tokenizer.json", json.loads(byte_tokenizer().to_str()), "not Whisper's"),
    ],
)
def test_a_checkpoint_that_is_not_understood_is_refused(file, changes, words, tmp_path):
    edit_json(write_whisper(tmp_path) / file, **changes)
    with pytest.raises((ModelError, UnsupportedError), match=words):
        tensorkiln.load_transcriber(tmp_path, backend="reference")


def test_a_tokenizer_that_was_saved_in_its_parts(tmp_path):
    folder, options = write_whisper(tmp_path), {"prompt": "déjà vu", "language": "fr"}
    want = tensorkiln.load_transcriber(folder, backend="reference").transcribe(babble(1), RATE, **options)
    whole = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "added_tokens.json").write_text(
        json.dumps({each["content"]: each["id"] for each in whole["added_tokens"]})
    )
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, whole["model"]["merges"])]), "utf-8")
    assert want.text
    assert tensorkiln.load_transcriber(folder, backend="reference").transcribe(babble(1), RATE, **options) == want
