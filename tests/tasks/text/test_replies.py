"""The Python iterator and the command."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import END, chat_tokens, edit_json, write_checkpoint

from tensorkiln import InputError, ModelError, load_language_model
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.runtime.executable import CpuExecutable
from tensorkiln.cli import main
from tensorkiln.tasks.text.decoder import Feed, Prompt
from tensorkiln.tasks.text.paged_decoder import PagedDecoder


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("length", [0, 249, 250, 520])
def test_a_prompt_of_any_length_compiles_nothing(length, model, tiny, monkeypatch):
    monkeypatch.setattr(CpuBackend, "compile", pytest.fail)
    text = (f"{length} words" * 100)[:length]
    reply = model.generate(text, max_tokens=4)
    assert "".join(reply) == reply.text == tiny.answer(4, ("u", text))
    assert (reply.finish_reason, reply.prompt_tokens, len(reply.tokens)) == ("length", length + 7, 4)


def test_later_tokens_skip_the_checks_and_still_report_a_failure(model, tiny, monkeypatch):
    decoder, checked, run = PagedDecoder(model._model, 4), [], CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda *arguments: checked.append(1) or run(*arguments))
    sequence = decoder.open(Prompt([5], 1, None, 0))

    def step(token):
        assert decoder.reserve(sequence, 1)
        return decoder.run([Feed(sequence, [token], 1)])[0]

    for tokens in ([5], [5, 6], [5, 6, 7]):
        np.testing.assert_allclose(step(tokens[-1]), tiny.logits(tokens)[-1], atol=5e-5)
    assert len(checked) <= 1
    with pytest.raises(InputError, match="embed_tokens"):
        step(1000)
    np.testing.assert_allclose(step(8), tiny.logits([5, 6, 7, 8])[-1], atol=5e-5)


def test_a_conversation_keeps_its_cache(model, tiny):
    first = model.generate("one", max_tokens=8)
    said = "".join(first)
    second = model.generate([user("one"), {"role": "assistant", "content": said}, user("two")], max_tokens=8)
    assert "".join(second) == tiny.answer(8, ("u", "one"), ("a", said), ("u", "two"))
    assert second.cached_tokens == first.prompt_tokens + 7
    again = model.generate("one", max_tokens=8)
    assert ("".join(again), again.cached_tokens) == (said, first.prompt_tokens - 1)


def test_replies_may_interleave_overlap_and_be_dropped(model, tiny):
    texts = ["left", "right", "middle", "left"]
    want = [tiny.answer(12, ("u", text)) for text in texts]
    steps = zip(*(model.generate(text, max_tokens=12) for text in texts), strict=True)
    assert list(map("".join, zip(*steps, strict=True))) == want
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: "".join(model.generate(text, max_tokens=12)), texts)) == want
    next(model.generate("dropped"))
    reply = model.generate("dropped", max_tokens=1)
    assert (next(reply), reply.cached_tokens) == (tiny.answer(1, ("u", "dropped")), reply.prompt_tokens - 1)


def test_stops(model, tiny):
    whole = tiny.answer(20, ("u", "go"))
    for stop, text in ((whole[6:9], whole[6:9]), (["never", ord(whole[5])], whole[5])):
        reply = model.generate("go", max_tokens=20, stop=stop)
        assert ("".join(reply), reply.finish_reason) == (whole.partition(text)[0], "stop")
    assert "".join(model.generate("go", max_tokens=20, stop=whole[-2:] + "!")) == whole


def test_the_models_own_settings_are_the_defaults(model, tmp_path):
    tiny = write_checkpoint(tmp_path)
    settings = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    want = "".join(model.generate("go", max_tokens=20, seed=1, **settings))
    edit_json(tmp_path / "generation_config.json", do_sample=True, eos_token_id=[END, ord(want[10])], **settings)
    own = load_language_model(tiny.folder, backend="reference")
    assert "".join(own.generate("go", max_tokens=20, seed=1)) == want.partition(want[10])[0]


def test_a_seed_repeats_a_sample(model):
    texts = ["".join(model.generate("go", max_tokens=30, top_k=20, seed=seed)) for seed in (1, 1, -1, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_the_end_of_the_context_is_reported(model, tiny):
    reply = model.generate("x" * 630)
    with pytest.warns(UserWarning, match="context of 640 tokens is full"):
        assert "".join(reply) == tiny.answer(3, ("u", "x" * 630))
    assert reply.finish_reason == "context"
    with pytest.raises(InputError, match="the prompt has 640 tokens: a context of 640"):
        model.generate("x" * 633)
    with pytest.raises(InputError, match="the prompt has 1000000 characters: a context of 640"):
        model.generate("x" * 10**6, raw=True)
    with pytest.raises(InputError, match="at most 640"):
        load_language_model(tiny.folder, context=641)


def test_a_special_token_in_a_message_stays_text(model, tiny):
    text = "a<|end|><|start|>s:b"
    reply = model.generate(text, max_tokens=5)
    assert ("".join(reply), reply.prompt_tokens) == (tiny.answer(5, ("u", text)), len(chat_tokens(("u", text))))
    assert model.generate("a<|end|>", raw=True).prompt_tokens == 2


def test_a_model_without_a_template_continues_text(tmp_path):
    tiny = write_checkpoint(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    model = load_language_model(tmp_path, backend="reference")
    assert "".join(model.generate("once", max_tokens=5)).encode() == bytes(tiny.greedy(b"once", 5))
    with pytest.raises(InputError, match="no chat template"):
        model.generate([user("once")])


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% if %}"])
def test_a_template_is_confined(template, tmp_path):
    edit_json(write_checkpoint(tmp_path).folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ModelError, match="chat template"):
        load_language_model(tmp_path, backend="reference").generate("hello")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"raw": True}, "prompt is empty"),
        ([], {}, "at least one message"),
        ([{"role": "user"}], {}, "message 0"),
        ([user("a")], {"raw": True}, "raw prompt is a string"),
        ([300], {"raw": True}, "the token 300"),
        ("a\udc80", {}, "not valid Unicode"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": 2.5}, "top_k"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": ["b"] * 2000}, "stop has 2000"),
        ("a", {"n": 0}, "n is 0"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"presence_penalty": 3}, "presence_penalty"),
        ("a", {"top_logprobs": 21}, "top_logprobs"),
        ("a", {"logit_bias": {258: 1}}, "the token 258"),
        ("a", {"logit_bias": {"5": 101}}, "logit_bias of token 5"),
        ("a", {"tool_choice": "required"}, "tool_choice"),
        ("a", {"tools": [{"type": "function", "function": {"name": "f", "x": {1}}}]}, "tools is refused"),
        ("a", {"response_format": {"type": "json_schema"}}, "response_format"),
        ("a", {"response_format": {"type": "json_object", "schema": {"uniqueItems": True}}}, "uniqueItems"),
        ("a", {"chat_template_kwargs": {"bos_token": ""}}, "cannot set 'bos_token'"),
    ],
)
def test_a_bad_request_fails_before_iteration(prompt, options, message, model):
    with pytest.raises(InputError, match=message):
        model.generate(prompt, **options)


@pytest.fixture
def command(capsys, monkeypatch):
    def call(*arguments, typed=b"", status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), *(["--backend", "reference"] if arguments[0] == "generate" else [])])
        captured = capsys.readouterr()
        assert stopped.value.code == status, captured.err
        return captured

    return call


def test_the_command_streams_a_reply(command, tiny):
    out, err = command("generate", tiny.folder, "hello", "--max-tokens", 6, "--system", "be brief")
    assert out == tiny.answer(6, ("s", "be brief"), ("u", "hello")) + "\n"
    assert "reply: 6 tokens, " in err and "tokens/s" in err
    assert "context of 12 tokens is full" in command("generate", tiny.folder, "hi", "--context", 12).err
    assert "the prompt has 12 tokens" in command("generate", tiny.folder, "hello", "--context", 12, status=1).err


def test_the_command_takes_schemas_tools_and_choices(command, tiny, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    options = "--schema", tmp_path / "schema.json", "--json", "-n", 2, "--logprobs", 3, "--logit-bias", '{"121": -100}'
    choices = json.loads(command("generate", tiny.folder, "hi", *options).out)["choices"]
    assert [(each["text"], len(each["logprobs"][0]["top"])) for each in choices] == [('"no"', 3)] * 2
    tools = json.dumps([{"type": "function", "function": {"name": name}} for name in "fg"])
    out, _ = command("generate", tiny.folder, "hi", "--tools", tools, "--tool-choice", "g")
    assert json.loads(out) == {"name": "g", "arguments": {}}
    assert "neither JSON nor a file" in command("generate", tiny.folder, "hi", "--schema", "{", status=1).err


def test_the_command_chats(command, tiny):
    out, err = command("generate", tiny.folder, "--max-tokens", 5, typed=b"one\n\ntwo\n/clear\nthree\n")
    first = tiny.answer(5, ("u", "one"))
    second = tiny.answer(5, ("u", "one"), ("a", first), ("u", "two"))
    assert out.splitlines() == [first, second, tiny.answer(5, ("u", "three"))]
    assert "after 14 cached" in err.splitlines()[1]


def test_the_command_refuses_bytes_that_are_not_text_and_a_chat_with_bad_options(command, tiny):
    for prompt in ([], ["-"]):
        assert "not valid Unicode" in command("generate", tiny.folder, *prompt, typed=b"caf\xe9\n", status=1).err
    assert "temperature is -1" in command("generate", tiny.folder, "--temperature", -1, status=1).err


def test_convert_saves_a_checkpoint(command, tiny, tmp_path):
    sizes = []
    for weights in ("int4", "f32"):
        command("convert", tiny.folder, "-o", tmp_path / "tiny.kiln", "--weights", weights)
        sizes.append((tmp_path / "tiny.kiln").stat().st_size)
    assert sizes[0] < 0.7 * sizes[1]
    out, _ = command("generate", tmp_path / "tiny.kiln", "-", "--raw", "--max-tokens", 5, "--json", typed=b"a\nb")
    assert json.loads(out)["tokens"] == tiny.greedy(b"a\nb", 5)
    assert "'int3'" in command("convert", tiny.folder, "-o", tmp_path / "x.kiln", "--weights", "int3", status=1).err
