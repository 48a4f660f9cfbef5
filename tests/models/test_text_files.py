"""A model's text files open in the encodings that editors write."""

import pytest

from model_runtime.errors import StartError
from model_runtime.models.adapters.files import CONFIG, WEIGHTS, open_adapter
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.tokenizer import read_chat_template
from tests.tiny_models import write_tiny_model

JSON_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize("encoding", JSON_ENCODINGS)
def test_a_config_means_the_same_in_every_encoding_of_json(tmp_path, encoding):
    config = write_tiny_model(tmp_path) / "config.json"
    expected = open_checkpoint(tmp_path).spec
    config.write_text(config.read_text(), encoding)
    assert open_checkpoint(tmp_path).spec == expected


@pytest.mark.parametrize("encoding", JSON_ENCODINGS)
def test_an_adapters_config_means_the_same_in_every_encoding_of_json(tmp_path, encoding):
    (tmp_path / WEIGHTS).touch()
    (tmp_path / CONFIG).write_text('{"r": 4, "lora_alpha": 8, "revision": "naïve"}', encoding)
    assert open_adapter(str(tmp_path), None)[1] == {"r": 4, "lora_alpha": 8, "revision": "naïve"}


def test_a_chat_template_loses_its_byte_order_mark_and_carriage_returns(tmp_path):
    file = tmp_path / "template.jinja"
    file.write_bytes("naïve\r\n{{ x }}".encode("utf-8-sig"))
    assert read_chat_template(file) == "naïve\n{{ x }}"
    file.write_bytes("naïve".encode("latin-1"))
    with pytest.raises(StartError, match="cannot read the chat template"):
        read_chat_template(file)
