"""What agents and evaluation harnesses ask of a language model, through their own clients."""

import asyncio
import json
from pathlib import Path
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from support.checkpoints import END, chat_tokens, write_checkpoint
from support.servers import serving

TOKEN, ORIGIN = "sesame", "https://app.example.org"
PRELUDE = f"""
import re, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from support.scripts import following
from tensorkiln.tasks.text import model

def script(prompt):
    text = bytes(token for token in prompt if token < 256).decode()
    if results := re.findall("<tool_response>\\n(.*)", text):
        return [*" and ".join(results).encode(), {END}]
    call = '<tool_call>\\n{{"name": "weather", "arguments": {{"city": "%s"}}}}\\n</tool_call>'
    return [*"\\n".join([call % "Oslo", call % "Rome"]).encode(), {END}] if "<tools>" in text else []

model.Sampler = following(script)
"""
HELLO = [{"role": "user", "content": "hello"}]
legacy = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Trip(pydantic.BaseModel):
    stops: list[Weather] = pydantic.Field(min_length=1, max_length=3)
    days: int | None = pydantic.Field(ge=1, le=30)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2000)


@pytest.fixture(scope="module")
def server(tiny):
    """Its model calls for the weather in two cities if it has tools, and then repeats the results."""
    with serving(tiny.folder, "--token", TOKEN, "--allow-origin", ORIGIN, prelude=PRELUDE) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"http://{server.address}/v1", api_key=TOKEN, max_retries=0, http_client=direct
    ) as each:
        yield each


@pytest.mark.parametrize("streams", [False, True])
def test_tools_are_called_and_answered(client, streams):
    def ask(messages):
        options = {
            "model": "any",
            "messages": messages,
            "tools": [openai.pydantic_function_tool(Weather, name="weather")],
        }
        if not streams:
            return client.chat.completions.parse(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    choice = ask(HELLO)
    calls = choice.message.tool_calls
    assert [call.function.parsed_arguments.city for call in calls] == ["Oslo", "Rome"]
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in zip(calls, "ab", strict=True)
    ]
    choice = ask([*HELLO, choice.message, *results])
    assert (choice.message.content, choice.finish_reason) == ("a and b", "stop")


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_framework_runs_its_loop(server, streams, monkeypatch):
    for switch in ("PYDANTIC_AI_NO_VERSION_CHECK", "PYDANTIC_AI_NO_BANNER", "DO_NOT_TRACK"):
        monkeypatch.setenv(switch, "1")
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def weather(city: str) -> str:
        """The weather in a city."""
        return f"rain in {city}"

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"http://{server.address}/v1", api_key=TOKEN, http_client=direct
        ) as client:
            model = OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, instructions="Be brief.", tools=[weather])
            if not streams:
                return (await agent.run("hello")).output
            async with agent.run_stream("hello") as result:
                return await result.get_output()

    assert asyncio.run(run()) == "rain in Oslo and rain in Rome"


def test_choices_are_parsed_into_a_pydantic_model(client):
    answer = client.chat.completions.parse(
        model="any", messages=HELLO, response_format=Trip, n=6, temperature=2, seed=0
    )
    assert [(choice.index, type(choice.message.parsed)) for choice in answer.choices] == [(n, Trip) for n in range(6)]
    assert len({choice.message.content for choice in answer.choices}) > 1
    assert answer.usage.prompt_tokens == len(chat_tokens(("u", "hello")))


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_logprobs_are_the_models_own(client, tiny):
    options = {"model": "any", "messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2, "n": 2}
    options |= {"logit_bias": {"33": 100}, "temperature": 0.5}
    want = log_softmax(tiny.logits([*chat_tokens(("u", "hello")), 33, 33]))[-3:]
    listed = client.chat.completions.create(**options).choices[1].logprobs.content
    assert [(each.token, each.bytes) for each in listed] == [("!", [33])] * 3
    np.testing.assert_allclose([each.logprob for each in listed], want[:, 33], atol=5e-5)
    tops = [[top.logprob for top in each.top_logprobs] for each in listed]
    np.testing.assert_allclose(tops, -np.sort(-want)[:, :2], atol=5e-5)
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    assert [
        each for choice in choices if choice.index and choice.logprobs for each in choice.logprobs.content
    ] == listed


@legacy
def test_completions_continue_and_score_text(client, tiny):
    want = [bytes(tiny.greedy(prompt, 16)).decode() for prompt in (b"once", b"twice")]
    answer = client.completions.create(model="any", prompt=["once", "twice"], n=2)
    assert [choice.text for choice in answer.choices] == [want[0], want[0], want[1], want[1]]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (9, 64)
    chunks = client.completions.create(model="any", prompt=list(b"once"), echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "once" + want[0]
    [scored] = client.completions.create(model="any", prompt="once", echo=True, logprobs=1, max_tokens=0).choices
    first, *rest = scored.logprobs.token_logprobs
    assert (scored.text, first, scored.logprobs.tokens, scored.logprobs.text_offset) == (
        "once",
        None,
        [*"once"],
        [0, 1, 2, 3],
    )
    np.testing.assert_allclose(rest, log_softmax(tiny.logits(list(b"onc")))[range(3), list(b"nce")], atol=5e-5)
    with pytest.raises(openai.BadRequestError, match="suffix is"):
        client.completions.create(model="any", prompt="once", suffix="more")


@legacy
def test_completions_cannot_probe_a_chat(client):
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "pin 4711"}], max_tokens=1)
    answers = [client.completions.create(model="any", prompt=f"<|start|>u:{guess}") for guess in ("pin 47", "pin 99")]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [1, 1]


def test_health_needs_no_token_and_an_allowed_page_gets_cors(server):
    assert server.ask("/health")[0] == 200
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "stream": True})
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example.org", None)):
        for request in (("OPTIONS", None, asking), ("POST", body, {"Authorization": f"Bearer {TOKEN}"})):
            with server.connect() as connection:
                connection.request(request[0], "/v1/chat/completions", request[1], request[2] | {"Origin": origin})
                assert connection.getresponse().headers["Access-Control-Allow-Origin"] == allowed
