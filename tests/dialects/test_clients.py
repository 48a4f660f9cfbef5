"""Real clients, unchanged, against `slotwise serve` with a real model."""

import json
import subprocess
from statistics import mean
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api_support import WAYS, ask, user
from tests.resources import SMOL
from tests.servers import SLOTWISE, Server

MODEL = "models/any-name.Q4_K_M.gguf"  # with one model served, every name reaches it
CAPITAL = [user("What is the capital of France?")]


class Place(BaseModel):
    """Looks up a place."""

    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def served():
    with Server(SMOL, "--ctx-size", 1024, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="no-key", max_retries=0) as client:
        yield client


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's opinion of /v1/completions
def test_the_openai_client_chats_and_completes(api):
    options = {"model": MODEL, "temperature": 0, "max_tokens": 12}
    whole = api.chat.completions.create(messages=CAPITAL, **options)
    assert "Paris" in whole.choices[0].message.content
    chunks = list(api.chat.completions.create(messages=CAPITAL, stream=True, **options))
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert whole._request_id == whole.id

    assert api.completions.create(prompt="1, 2, 3,", stop="6", **options).choices[0].text == " 4, 5, "
    assert [model.id for model in api.models.list()] == [api.models.retrieve(SMOL).id] == [SMOL]
    with pytest.raises(openai.BadRequestError) as refusal:
        api.chat.completions.create(messages=[user("word " * 2000)], stream=True, **options)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_the_openai_clients_helpers_parse_and_accumulate(api):
    options = {"model": MODEL, "messages": CAPITAL, "temperature": 0, "max_tokens": 100}
    answer = api.chat.completions.parse(response_format=Place, logprobs=True, seed=3, **options)
    parsed = answer.choices[0]
    assert answer.slotwise["seed"] == 3
    assert isinstance(parsed.message.parsed, Place)
    with api.chat.completions.stream(response_format=Place, logprobs=True, **options) as stream:
        kinds = {event.type for event in stream}
        streamed = stream.get_final_completion().choices[0]
    assert {"content.delta", "content.done", "logprobs.content.done"} <= kinds
    assert (streamed.message.parsed, streamed.logprobs) == (parsed.message.parsed, parsed.logprobs)


def test_the_openai_client_goes_round_a_tool_call(api):
    options = {"model": MODEL, "temperature": 0, "tools": [openai.pydantic_function_tool(Place)]}
    calling = {
        "messages": CAPITAL,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 100,
    }
    with api.chat.completions.stream(**calling, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Place)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
    after = api.chat.completions.create(messages=[*CAPITAL, choice.message, result], max_tokens=8, **options)
    assert after.usage.prompt_tokens_details.cached_tokens > 0


def test_langchain_invokes_streams_and_calls_tools(served):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        base_url=f"{served.url}/v1", api_key="no-key", model=MODEL, temperature=0, max_tokens=100
    )
    answer = model.invoke(CAPITAL, stop=["."])
    assert "Paris" in answer.content
    chunks = list(model.stream(CAPITAL, stop=["."], stream_usage=True))
    joined = sum(chunks[1:], chunks[0])
    assert joined.content == answer.content
    assert joined.usage_metadata["total_tokens"] == answer.usage_metadata["total_tokens"]
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Place, method=method).invoke(CAPITAL), Place)


def test_a_huge_temperature_gives_the_same_nonsense_on_every_route(served):
    fields = {"seed": 1, "max_tokens": 10, "logprobs": True}
    prompt = served.client.post("/apply-template", json={"messages": CAPITAL}).json()["prompt"]
    fields |= {"messages": CAPITAL, "prompt": prompt, "text_input": prompt}  # each route reads its own
    answers = [ask(served.client, *way, temperature=100, top_k=100, **fields) for way in WAYS]
    assert len({answer.texts[0] for answer in answers}) == 1
    sensible = ask(served.client, "chat", temperature=0, **fields)
    assert mean(answers[0].logprobs) < -5 < -1.5 < mean(sensible.logprobs)


def test_tritons_example_works_as_typed(served):
    body = (
        '{"text_input": "What is machine learning?", "max_tokens": 20, "bad_words": "", "stop_words": "", '
        '"temperature": 100.0, "top_k": 100}'
    )
    command = ["curl", "-s", "-X", "POST", f"{served.url}/v2/models/ensemble/generate", "-d", body]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert answer["slotwise"]["ignored"] == []
    assert 0 < answer["usage"]["completion_tokens"] <= 20
    assert isinstance(answer["text_output"], str)


def test_slotwise_chat_answers_each_line(served):
    command = [*SLOTWISE, "chat", "--url", served.url, "--system", "Answer in one short sentence."]
    done = subprocess.run(command, input="Say hello.\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert "tokens" in done.stderr
