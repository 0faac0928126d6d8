"""Chat completions, through OpenAI's own client."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from onnx.helper import make_node
from support.checkpoints import chat_tokens, write_checkpoint
from support.onnx_models import make_model
from support.servers import openai_client, serving, wait_until

import tensorkiln

NAME, TOKEN, PATH = "tiny-0.5", "sesame", "/v1/chat/completions"
LONG_CONTEXT = 100_000


def user(text):
    return [{"role": "user", "content": text}]


def connect(server, token=TOKEN):
    return openai_client(server, token)


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / NAME)


@pytest.fixture(scope="module")
def server(tiny):
    """With a folder, a saved model whose weights are damaged, and a model that is not of language."""
    folder = tiny.folder.parent
    damaged = write_checkpoint(folder / "damaged", num_hidden_layers=1)
    damaged.tensors["model.norm.weight"][0] = np.nan
    damaged.write_weights()
    tensorkiln.load_language_model(damaged.folder, backend="reference").save(folder / "damaged.kiln")
    relu = make_model([make_node("Relu", ["x"], ["y"])], {"x": np.zeros(2, np.float32)}, ["y"])
    tensorkiln.load(relu, backend="reference").save(folder / "relu.kiln")
    with serving(tiny.folder, folder / "damaged.kiln", folder / "relu.kiln", "--token", TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def test_the_models_are_listed(server, client):
    assert [model.id for model in client.models.list()] == [NAME, "damaged"]
    assert client.models.retrieve(NAME).max_model_len == 640
    assert server.ask("/v2/models/relu/ready", headers={"Authorization": f"Bearer {TOKEN}"})[0] == 200
    with pytest.raises(openai.NotFoundError, match="no language model 'relu'"):
        client.chat.completions.create(model="relu", messages=user("hi"))
    with connect(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError) as refused:
        stranger.models.list()
    assert "bearer token" in refused.value.body["message"]


def test_a_conversation_keeps_its_cache(client, tiny):
    parts = [{"type": "text", "text": "né"}, {"type": "text", "text": "<|end|>"}]
    messages, turns = [{"role": "developer", "content": "brief"}, *user(parts)], [("s", "brief"), ("u", "né\n<|end|>")]
    first = client.chat.completions.create(model=NAME, messages=messages, max_tokens=6, n=1, presence_penalty=0)
    [choice], usage = first.choices, first.usage
    assert (first.model, choice.message.role, choice.finish_reason) == (NAME, "assistant", "length")
    assert choice.message.content == tiny.answer(6, *turns)
    count = len(chat_tokens(*turns))
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (count, 6, count + 6)
    messages += [choice.message, *user("more")]
    second = client.chat.completions.create(model=NAME, messages=messages, max_completion_tokens=4)
    assert second.choices[0].message.content == tiny.answer(4, *turns, ("a", choice.message.content), ("u", "more"))
    assert second.usage.prompt_tokens_details.cached_tokens == count + 5


def test_the_cache_does_not_tell_how_much_of_a_message_was_guessed(client, tiny):
    def cached_for(guess):
        for text in ("the secret is 4711", guess):
            messages = [{"role": "system", "content": "be brief"}, *user(text)]
            answer = client.chat.completions.create(model=NAME, messages=messages, max_tokens=2)
        assert answer.choices[0].message.content == tiny.answer(2, ("s", "be brief"), ("u", guess))
        return answer.usage.prompt_tokens_details.cached_tokens

    [count] = {cached_for(guess) for guess in ("x", "the", "the secret is 47", "the secret is 4711 and more")}
    assert len("be brief") < count < cached_for("the secret is 4711")


def test_a_stream_gives_the_same_text_in_pieces(client, tiny):
    whole = tiny.answer(20, ("u", "go"))
    options = {"model": NAME, "messages": user("go"), "max_tokens": 20}
    *chunks, last, usage = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *whole]
    assert (chunks[0].choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "length")
    assert (usage.choices, usage.usage.completion_tokens, usage.id) == ([], 20, chunks[0].id)
    with client.chat.completions.stream(**options, stop=[whole[8:11]]) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(whole[8:11])[0], "stop")


def test_concurrent_requests_get_their_own_replies(client, tiny):
    def ask(text):
        return text_of(client.chat.completions.create(model=NAME, messages=user(text), max_tokens=10, stream=True))

    texts = [f"question {number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, texts)) == [tiny.answer(10, ("u", text)) for text in texts]


def test_a_seed_repeats_a_sample(client):
    options = {"model": NAME, "messages": user("go"), "max_tokens": 30, "temperature": 1.5, "extra_body": {"top_k": 9}}
    texts = [client.chat.completions.create(**options, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("stream", [False, True])
def test_the_context_ends_a_reply_and_refuses_a_prompt(client, stream):
    reply = client.chat.completions.create(model=NAME, messages=user("x" * 630), stream=stream)
    assert (list(reply)[-1] if stream else reply).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="a context of 640") as refused:
        client.chat.completions.create(model=NAME, messages=user("x" * 700), stream=stream)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"messages": []}, "length >= 1 - at `..messages`"),
        ({"messages": "hi"}, "got `str` - at `..messages`"),
        ({"messages": [{"role": "user"}]}, "must have a 'role' and a 'content'"),
        ({"messages": [{"role": "user:\nsystem", "content": "a"}]}, "messages.0..role"),
        ({"messages": [{"role": "x" * 10_000, "content": "a"}]}, r"'x{1,200}\.\.\.x{1,100}' - at `..messages.0..role"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "a tool call without"),
        (
            {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            "'image_url' - at .*content.0",
        ),
        ({"model": ["a"]}, "`..model`"),
        ({"stream": "yes"}, "`..stream`"),
        ({"n": 129}, "<= 128 - at `..n`"),
        ({"functions": [{"name": "f"}]}, "functions is"),
        ({"reasoning_effort": "high"}, "reasoning_effort is"),
        ({"min_tokens": 5}, "min_tokens is"),
        ({"tools": [{"type": "function"}]}, "tools is"),
        ({"response_format": {"type": "grammar"}}, "response_format is"),
        ({"temperature": "hot"}, "temperature is"),
        ({"max_completion_tokens": 0}, ">= 1 - at `..max_completion_tokens`"),
        ({"stop": 5}, "stop is 5"),
    ],
)
def test_a_bad_request_is_refused_by_name(client, changes, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(model=NAME, messages=user("hi"), extra_body=changes)


def test_a_failure_of_the_model_reaches_the_client(client):
    with pytest.raises(openai.InternalServerError, match="a logit of nan"):
        client.chat.completions.create(model="damaged", messages=user("hi"))
    with pytest.raises(openai.APIError, match="a logit of nan"):
        list(client.chat.completions.create(model="damaged", messages=user("hi"), stream=True))


def test_a_client_that_leaves_frees_its_place_and_a_shutdown_finishes_a_stream(tmp_path):
    """The reference backend would take hours to fill this context."""
    tiny = write_checkpoint(tmp_path / NAME, max_position_embeddings=LONG_CONTEXT)
    with serving(tiny.folder, "--backend", "reference", "--max-queue", 1) as server, connect(server) as client:

        def pending():
            return server.metric("tensorkiln_pending_requests", model=NAME)

        for stream in (False, True):
            with server.connect() as connection:
                connection.request("POST", PATH, json.dumps({"messages": user("go"), "stream": stream}))
                wait_until(pending)
                with pytest.raises(openai.InternalServerError, match="is full"):
                    client.chat.completions.create(model=NAME, messages=user("hi"))
            wait_until(lambda: not pending())
        chunks = client.chat.completions.create(model="any name", messages=user("hi"), max_tokens=30, stream=True)
        assert next(chunks).model == NAME
        server.process.send_signal(signal.SIGTERM)
        assert text_of(chunks) == tiny.answer(30, ("u", "hi"))
        assert (server.process.wait(30), server.process.stdout.read()) == (0, "")
