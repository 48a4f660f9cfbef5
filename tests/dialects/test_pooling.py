"""Embeddings and reranking, as their clients use them."""

import numpy as np
import openai
import pytest

from model_runtime.models.checkpoint import resolve
from tests.api_fixtures import model_config, serving
from tests.api_support import answer_of, error_of
from tests.local_server import eventually
from tests.resources import MINILM, RERANKER

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Berlin is in Germany."]
QUERY = "What is the capital of France?"
ADVICE = "check_embedding_ctx_length=False"


@pytest.fixture(scope="module")
def served():
    with serving(model_config(resolve(MINILM), "embed"), model_config(resolve(RERANKER), "rank")) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_documents_are_ranked_and_billed(served, path):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1]}, DOCUMENTS[2]]
    answer = answer_of(served.client.post(path, json={"query": QUERY, "documents": documents, "top_n": 2}))
    first, second = answer["results"]
    assert (first["index"], second["index"]) == (1, 2)
    assert first["relevance_score"] > 0 > second["relevance_score"]
    assert first.get("document") == (None if path == "/v2/rerank" else {"text": DOCUMENTS[1]})
    record = served.usage_records()[-1]
    assert (record["model"], record["tokens"]["prompt"]) == ("rank", answer["usage"]["total_tokens"])


def test_a_long_document_is_cut_or_refused_by_its_index(served):
    def rerank(**fields):
        return served.client.post(
            "/v1/rerank", json={"query": "a", "documents": ["a", "word " * 600]} | fields
        )

    assert answer_of(rerank())["usage"]["total_tokens"] == 5 + 512
    assert answer_of(rerank(max_tokens_per_doc=10))["usage"]["total_tokens"] == 5 + 14
    assert error_of(rerank(truncation=False))["message"].startswith("`documents[1]`")
    assert error_of(rerank(documents=["a", 5]))["param"] == "documents[1]"
    assert "only gives embeddings" in error_of(rerank(model="embed"))["message"]


def test_a_long_input_is_cut_or_refused_by_its_index(served):
    def embed(**fields):
        return served.client.post("/v1/embeddings", json={"input": ["a"] * 40 + ["word " * 60_000]} | fields)

    for inputs in (["word " * 300], ["word " * 60_000], [""], [[5]]):
        assert error_of(embed(input=["a"] * 40 + inputs))["message"].startswith("`input[40]`")
    for fields, length in [
        ({"truncation": "auto"}, 256),
        ({"truncate_prompt_tokens": -1}, 256),
        ({"truncate_prompt_tokens": 9}, 9),
    ]:
        assert answer_of(embed(**fields))["usage"]["prompt_tokens"] == 40 * 3 + length


def test_ids_from_an_openai_sdk_need_the_models_frame(served):
    api = openai.OpenAI(base_url=f"{served.url}/v1", api_key="no-key", max_retries=0).embeddings
    for ids in ([7592, 2088], [101, 99_000, 102], [101, *[7592] * 300, 102]):
        with pytest.raises(openai.BadRequestError, match=ADVICE):
            api.create(model="embed", input=[ids])
    framed, text = (
        api.create(model="embed", input=each).data[0].embedding for each in ([101, 7592, 102], "hello")
    )
    np.testing.assert_array_equal(framed, text)
    unchecked = (
        api.create(model="embed", input=[7592], extra_body={"check_token_ids": False}).data[0].embedding
    )
    plain = answer_of(served.client.post("/v1/embeddings", json={"input": [7592]}))["data"][0]["embedding"]
    np.testing.assert_allclose(unchecked, plain)


def test_models_tell_their_windows(served):
    def windows():
        return {
            each["id"]: each["max_model_len"] for each in answer_of(served.client.get("/v1/models"))["data"]
        }

    eventually(lambda: windows() == {"embed": 256, "rank": 512})
