"""Triton's protocol, through tritonclient on both of its transports."""

import contextlib
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.api_fixtures import model_config, serving, write_tenants
from tests.api_support import ScriptedEngine, answer_of
from tests.local_server import eventually
from tests.servers import free_port

TRANSPORTS = pytest.mark.parametrize("library", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
ASKING = {"text_input": "Hello", "max_tokens": 12, "temperature": 0.7, "random_seed": 5, "stop_words": ""}


def key():
    """A new dict each time, since the HTTP client adds to it."""
    return {"headers": {"authorization": "Bearer key-a"}}


def tensors(library, **fields):
    """Each field as a tensor of the shape [1, 1], as TensorRT-LLM's examples send them."""
    inputs = []
    for name, value in fields.items():
        kinds = {str: object, bool: bool, int: np.int32, float: np.float32}
        array = (
            np.array([value], np.int32)
            if isinstance(value, list)
            else np.array([[value]], kinds[type(value)])
        )
        inputs.append(library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def text_of(result):
    return result.as_numpy("text_output")[0].decode()


@contextlib.contextmanager
def connected(library, http_port, grpc_port):
    port = grpc_port if library is tritonclient.grpc else http_port
    with contextlib.closing(library.InferenceServerClient(f"127.0.0.1:{port}")) as client:
        yield client


@contextlib.contextmanager
def streaming(client, **options):
    """A queue of (result, error)."""
    responses = queue.Queue()
    client.start_stream(lambda result, error: responses.put((result, error)), **options)
    try:
        yield responses
    finally:
        client.stop_stream(cancel_requests=True)


def until_final(responses, count=1):
    """The results by request id."""
    results = {}
    while count:
        result, error = responses.get(timeout=60)
        assert error is None, error
        results.setdefault(result.get_response().id, []).append(result)
        count -= result.get_response().parameters["triton_final_response"].bool_param
    return results


@pytest.fixture(scope="module")
def served(tiny_folder, tmp_path_factory):
    tenants = write_tenants(tmp_path_factory.mktemp("triton"), a={}, b={"requests_per_minute": 1})
    models = model_config(tiny_folder, "org/tiny"), model_config(tiny_folder, "scripted")
    with serving(
        *models, engines={"scripted": ScriptedEngine()}, tenants=tenants, grpc_port=free_port()
    ) as server:
        server.client.headers.update(key()["headers"])
        yield server


@pytest.fixture
def triton(served, library):
    with connected(library, served.url.rpartition(":")[2], served.config.grpc_port) as client:
        yield client


def generated(served, path="generate", **fields):
    return answer_of(served.client.post(f"/v2/models/org/tiny/{path}", json=fields))


@TRANSPORTS
def test_health_and_metadata(triton, library):
    as_json = {"as_json": True} if library is tritonclient.grpc else {}
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("org/tiny", **key()) and triton.is_model_ready("org/tiny", "1", **key())
    assert not triton.is_model_ready("other", **key()) and not triton.is_model_ready("org/tiny", "2", **key())
    assert triton.get_server_metadata(**key(), **as_json)["name"] == "slotwise"
    metadata = triton.get_model_metadata("org/tiny", "1", **key(), **as_json)
    assert (metadata["inputs"][0]["name"], metadata["outputs"][0]["datatype"]) == ("text_input", "BYTES")
    config = triton.get_model_config("org/tiny", **key(), **as_json)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_STRING"


@TRANSPORTS
def test_infer_gives_the_text_of_generate_and_a_usage_record(served, triton, library):
    expected = generated(served, **ASKING, return_tokens=True, return_log_probs=True)
    result = triton.infer("org/tiny", tensors(library, **ASKING, return_log_probs=True), "1", **key())
    assert text_of(result) == expected["text_output"]
    assert result.as_numpy("output_ids").tolist() == [expected["slotwise"]["tokens"]]
    np.testing.assert_allclose(
        result.as_numpy("output_log_probs")[0], expected["output_log_probs"], atol=1e-6
    )
    assert served.usage_records()[-1]["tenant"] == "a"

    ids = answer_of(served.client.post("/tokenize", json={"prompt": "Hello"}))["tokens"]
    inputs = tensors(library, input_ids=ids, request_output_len=12, temperature=0.7, random_seed=5)
    result = triton.infer("org/tiny", inputs, outputs=[library.InferRequestedOutput("text_output")], **key())
    assert (text_of(result), result.as_numpy("output_ids")) == (expected["text_output"], None)


@TRANSPORTS
def test_sampling_params_and_guided_decoding_take_effect(triton, library):
    guided = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "é[0-9]{3}"}
    inputs = tensors(library, text_input="Hi", sampling_param_exclude_input_from_output=False, **guided)
    text = text_of(triton.infer("org/tiny", inputs, **key()))
    assert text.startswith("Hié") and text[3:].isdigit()
    inputs = tensors(library, text_input="Hi", sampling_param_max_tokens=3, sampling_param_ignore_eos=True)
    assert triton.infer("org/tiny", inputs, parameters={"n": 2}, **key()).as_numpy(
        "sequence_length"
    ).tolist() == [3, 3]


@TRANSPORTS
def test_errors_reach_the_client_as_text(triton, library):
    asking = tensors(library, **ASKING)
    for attempt, message in [
        (lambda: triton.infer("org/tiny", asking), "No API key"),
        (lambda: triton.infer("other", asking, **key()), "does not exist"),
        (
            lambda: triton.infer("org/tiny", tensors(library, text_input="a", top_p=2.0), **key()),
            "`top_p` must be",
        ),
        (
            lambda: triton.infer("org/tiny", asking, outputs=[library.InferRequestedOutput("x")], **key()),
            "no output",
        ),
        (lambda: triton.get_inference_statistics("org/tiny", **key()), "no route|not found"),
        (
            lambda: [triton.infer("org/tiny", asking, headers={"x-api-key": "key-b"}) for _ in "ab"],
            "is used up",
        ),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            attempt()


def test_only_the_two_released_paths_keep_openais_errors(served):
    released, versioned = (
        served.client.post(f"/v2/models/org/tiny/{p}generate", json={}) for p in ("", "versions/1/")
    )
    assert versioned.json()["error"] == released.json()["error"]["message"] == "`text_input` is required."
    assert (
        generated(served, "versions/1/generate", **ASKING)["text_output"]
        == generated(served, **ASKING)["text_output"]
    )


def test_tensors_may_be_json_and_a_damaged_one_is_refused(served):
    text = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": [["Hello"]]}
    others = {name: value for name, value in ASKING.items() if name != "text_input"}
    (output, *_) = generated(served, "infer", inputs=[text], parameters=others)["outputs"]
    assert output["data"] == [generated(served, **ASKING)["text_output"]]
    header = json.dumps({"inputs": [text | {"parameters": {"binary_data_size": 6}}]}).encode()
    for binary in (b"\x09\0\0\0ab", b"\x02\0\0\0\xff\xff", b"\x02\0"):
        headers = {"inference-header-content-length": str(len(header))}
        response = served.client.post("/v2/models/org/tiny/infer", content=header + binary, headers=headers)
        assert (response.status_code, "does not hold 1 values" in response.json()["error"]) == (400, True)


@pytest.mark.parametrize("library", [tritonclient.grpc])
def test_a_grpc_stream_runs_requests_side_by_side_and_outlives_their_errors(served, triton, library):
    engine = served.engines["scripted"]
    engine.text, engine.finish = "So far", None
    with streaming(triton, **key()) as responses:
        for name in ("stopped", "hung up"):
            triton.async_stream_infer(
                "scripted", tensors(library, text_input="a", stream=True), request_id=name
            )
            assert text_of(responses.get(timeout=60)[0]) == "So far"
        triton.async_stream_infer("org/tiny", tensors(library, text_input="a", n=0))
        assert "`n` must be" in responses.get(timeout=60)[1].message()
        for name, stream in (("pieces", True), ("whole", False)):
            triton.async_stream_infer("org/tiny", tensors(library, **ASKING, stream=stream), request_id=name)
        results = until_final(responses, 2)
        assert len(results["whole"]) == 1
        texts = {"".join(map(text_of, each)) for each in results.values()}
        assert texts == {generated(served, **ASKING)["text_output"]}
        triton.async_stream_infer("scripted", tensors(library, stop=True), request_id="stopped")
        eventually(lambda: len(engine.cancelled) == 1)
    eventually(lambda: len(engine.cancelled) == 2)
