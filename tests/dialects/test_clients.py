"""Real clients, unchanged, against `slotwise serve` with a real model."""

import asyncio
import json
import subprocess
from statistics import mean
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api_support import WAYS, ask, user
from tests.dialects import test_triton
from tests.dialects.test_pooling import ADVICE, DOCUMENTS, QUERY
from tests.resources import MINILM, RERANKER, SMOL
from tests.servers import SLOTWISE, Server, free_port

MODEL = "models/any-name.Q4_K_M.gguf"  # with one model served, every name reaches it
CAPITAL = [user("What is the capital of France?")]


class Place(BaseModel):
    """Looks up a place."""

    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def served():
    with Server(SMOL, "--max-model-len", 1024, "--threads", 1, "--grpc-port", port := free_port()) as server:
        server.grpc_port = port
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


def test_the_openai_client_streams_a_response_and_goes_on_from_it(api):
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": 100}
    events = list(api.responses.create(input=CAPITAL, stream=True, **options))
    for event in events:
        type(event).model_validate(event.to_dict())
    first = events[-1].response
    assert "Paris" in first.output_text
    second = api.responses.parse(
        input="As JSON.", previous_response_id=first.id, text_format=Place, **options
    )
    assert isinstance(second.output_parsed, Place)
    assert second.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_goes_round_a_tool_call(served, monkeypatch, streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{served.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "no-key")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    asked = []

    @agents.function_tool
    def capital_of(country: Literal["France", "Peru"]) -> str:
        """Gives a country's capital."""
        asked.append(country)
        return "Paris"

    # A model this small calls no tool unless it must. The SDK lifts that after the first call.
    settings = agents.ModelSettings(tool_choice="capital_of", temperature=0, max_tokens=60)
    agent = agents.Agent(name="guide", instructions="Be brief.", tools=[capital_of], model_settings=settings)

    async def run():
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai.AsyncOpenAI()))
        if not streamed:
            return await agents.Runner.run(agent, CAPITAL, run_config=config)
        result = agents.Runner.run_streamed(agent, CAPITAL, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    result = asyncio.run(run())
    assert asked[0] == "France"
    assert len(result.raw_responses) > 1 and isinstance(result.final_output, str) and result.final_output


def test_the_anthropic_client_chats_streams_and_calls_a_tool(served):
    import anthropic

    api = anthropic.Anthropic(base_url=served.url, api_key="no-key").messages
    options = {"model": "claude-any", "max_tokens": 100, "extra_body": {"temperature": 0}}
    whole = api.create(messages=CAPITAL, **options)
    with api.stream(messages=CAPITAL, **options) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    options["tools"] = [
        {"name": "place", "input_schema": Place.model_json_schema() | {"additionalProperties": False}}
    ]
    calling = api.create(messages=CAPITAL, tool_choice={"type": "tool", "name": "place"}, **options)
    (call,) = calling.content
    assert (calling.stop_reason, type(Place(**call.input))) == ("tool_use", Place)
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "Paris"}])
    after = api.create(messages=[*CAPITAL, calling.to_param(), result], **options)
    assert after.usage.cache_read_input_tokens > 0


@test_triton.TRANSPORTS
def test_tritonclient_infers_and_streams(served, library):
    fields = {"text_input": "1, 2, 3,", "max_tokens": 6, "top_k": 1}
    with test_triton.connected(library, served.port, served.grpc_port) as client:
        assert client.is_model_ready("ensemble")
        assert (
            test_triton.text_of(client.infer("ensemble", test_triton.tensors(library, **fields))) == " 4, 5,"
        )
        if hasattr(client, "start_stream"):
            with test_triton.streaming(client) as responses:
                client.async_stream_infer("ensemble", test_triton.tensors(library, **fields, stream=True))
                (results,) = test_triton.until_final(responses).values()
            assert "".join(map(test_triton.text_of, results)) == " 4, 5,"


@pytest.mark.slow
def test_langchain_retrieves_and_reranks(tmp_path, monkeypatch):
    import tiktoken
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    # OpenAI's vocabulary cannot be downloaded here, so one of single bytes stands in for it.
    ranks = {bytes([byte]): byte for byte in range(256)}
    stand_in = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda name: stand_in)
    (tmp_path / "config.yaml").write_text(f"threads: 1\nmodels: [{MINILM}, {RERANKER}]")
    with Server("--config", tmp_path / "config.yaml") as server:
        options = {"base_url": f"{server.url}/v1", "api_key": "no-key", "model": MINILM}
        with pytest.raises(openai.BadRequestError, match=ADVICE):
            OpenAIEmbeddings(**options).embed_query(QUERY)
        store = InMemoryVectorStore.from_texts(
            DOCUMENTS, OpenAIEmbeddings(check_embedding_ctx_length=False, **options)
        )
        found = store.similarity_search(QUERY, k=3)
        reranker = CohereRerank(base_url=server.url, cohere_api_key="no-key", model=RERANKER, top_n=1)
        (best,) = reranker.compress_documents(found[::-1], QUERY)
    assert found[0].page_content == best.page_content == DOCUMENTS[1]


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
