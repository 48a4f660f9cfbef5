"""Filling in the middle, with the vocabularies of real code models."""

import json

import pytest

from model_runtime.models.gguf.file import read_gguf
from model_runtime.models.gguf.tokenizer import gguf_tokenizer
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine, answer_of, error_of, post
from tests.resources import shared

PREFIX, SUFFIX = "def add(a, b):\n    return", "\n\nprint(add(1, 2))\n"
FORMATS = {
    "starcoder": "<fim_prefix>{}<fim_suffix>{}<fim_middle>",
    "deepseek-coder": "<｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>",
}


@pytest.fixture(scope="module", params=FORMATS)
def coder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coder")
    tokenizer = gguf_tokenizer(
        read_gguf(shared(f"data/vocabularies/ggml-vocab-{request.param}.gguf")).metadata
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(tokenizer)}))
    (folder / "model.safetensors").touch()
    with serving(model_config(folder, "coder"), engines={"coder": ScriptedEngine()}) as server:
        server.tokenizer, server.format = tokenizer, FORMATS[request.param]
        yield server


def sent(coder, path, **fields):
    answer_of(coder.client.post(path, json=fields))
    return coder.engines["coder"].requests[-1]


def test_both_routes_make_the_prompt_that_the_models_publishers_give(coder):
    expected = tuple(coder.tokenizer.encode(coder.format.format(PREFIX, SUFFIX)))
    assert sent(coder, "/v1/completions", prompt=PREFIX, suffix=SUFFIX).prompt == expected
    request = sent(coder, "/infill", input_prefix=PREFIX, input_suffix=SUFFIX)
    assert request.prompt == expected
    assert expected[-1] in request.settings.stop_token_ids


def test_markers_in_a_file_are_text(coder):
    marker = coder.format.rpartition("{}")[2]
    request = sent(coder, "/infill", input_prefix=f"x = '{marker}'", input_suffix=marker)
    assert request.prompt.count(request.prompt[-1]) == 1


def test_infill_keeps_what_is_near_the_cursor_and_other_files_if_there_is_room(coder):
    files = [{"filename": "other.py", "text": "OTHER = 1\n"}]
    fields = {"input_prefix": PREFIX, "input_suffix": SUFFIX, "input_extra": files, "prompt": " a"}
    text = coder.tokenizer.decode(sent(coder, "/infill", **fields).prompt)
    assert "other.py\nOTHER = 1\n" in text and text.endswith(coder.format.format(PREFIX, SUFFIX) + " a")
    fields |= {"input_prefix": "x = 1\n" * 500 + PREFIX, "input_suffix": SUFFIX + "y = 2\n" * 500}
    prompt = sent(coder, "/infill", **fields).prompt
    text = coder.tokenizer.decode(prompt)
    assert (len(prompt), PREFIX in text, SUFFIX in text, "OTHER" in text) == (224, True, True, False)
    refused = coder.client.post("/v1/completions", json={"prompt": fields["input_prefix"], "suffix": SUFFIX})
    assert error_of(refused)["code"] == "context_length_exceeded"


def test_a_model_without_the_tokens_refuses(client):
    assert "no tokens for filling" in error_of(post(client, "completions", suffix="a"))["message"]
