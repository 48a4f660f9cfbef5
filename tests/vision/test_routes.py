"""Pictures over HTTP: in each dialect, as people save them, by URL, and beyond the limits."""

import base64
import contextlib
import http.server
import threading
import time

import httpx
import numpy as np
import pytest
from PIL import Image

from model_runtime.models.vision import decoding
from serve_app.generation import fetching
from tests.api_fixtures import model_config, serving
from tests.tiny_models import write_tiny_model
from tests.vision.models import data_url, file_of, image_part, noise, write_seeing_model

PICTURE = noise(40, 30)
FIXED = {"model": "seeing", "seed": 3, "ignore_eos": True, "temperature": 2}


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        target = self.path.partition("?to=")[2]
        if self.path == "/slow":
            time.sleep(1)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("Location", "/a?to=again" if target == "again" else target)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(bytes(33 * 2**20) if self.path == "/huge" else file_of(PICTURE))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that is allowed, and one that is not."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for server in servers:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def server(tmp_path_factory, hosts):
    folder = tmp_path_factory.mktemp("seeing")
    write_seeing_model(folder / "seeing", "qwen3_vl")
    models = [
        model_config(folder / "seeing", "seeing"),
        model_config(write_tiny_model(folder / "plain", tokenizer=True), "plain"),
    ]
    options = {
        "allowed_media_hosts": [hosts[0].url.removeprefix("http://")],
        "database": f"sqlite:///{folder}/db",
    }
    with serving(*models, **options) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def chat(client, *parts, messages=None, **fields):
    messages = messages or [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    return client.post("/v1/chat/completions", json=FIXED | {"messages": messages, "max_tokens": 8} | fields)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_all_dialects_see_the_same(client):
    expected = chat(client, image_part(PICTURE))
    assert text_of(expected) != text_of(chat(client, image_part(noise(40, 30, seed=1))))
    parts = [{"type": "input_image", "image_url": data_url(PICTURE)}, {"type": "input_text", "text": "What?"}]
    body = FIXED | {"input": [{"role": "user", "content": parts}], "max_output_tokens": 8}
    response = client.post("/v1/responses", json=body).json()
    assert response["output"][0]["content"][0]["text"] == text_of(expected)
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(file_of(PICTURE)).decode(),
    }
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    body = FIXED | {"messages": [{"role": "user", "content": blocks}], "max_tokens": 8}
    assert client.post("/v1/messages", json=body).json()["content"][0]["text"] == text_of(expected)
    tokens = expected.json()["usage"]["prompt_tokens"]
    assert client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == tokens

    # A stored response keeps its picture for the next.
    later = FIXED | {"input": "And?", "previous_response_id": response["id"], "max_output_tokens": 1}
    assert (
        client.post("/v1/responses", json=later).json()["usage"]["input_tokens_details"]["cached_tokens"]
        >= 32
    )


def test_a_tool_result_may_hold_pictures(client):
    call = {"id": "1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}

    def turns(picture):
        result = {"role": "tool", "tool_call_id": "1", "content": [image_part(picture), image_part(PICTURE)]}
        return [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]

    prompt = client.post("/apply-template", json={"model": "seeing", "messages": turns(PICTURE)}).json()[
        "prompt"
    ]
    assert prompt.count("<open>" + "<image>" * 20 + "<close>") == 2
    assert text_of(chat(client, messages=turns(PICTURE))) != text_of(
        chat(client, messages=turns(noise(40, 30, 1)))
    )
    source = {"type": "base64", "media_type": "image/png", "data": "bm90IGEgcGljdHVyZQ=="}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": ["Here", {"type": "image", "source": source}],
    }
    body = FIXED | {"messages": [{"role": "user", "content": [result]}], "max_tokens": 1}
    assert "`messages[0].content[0].content[1]` is not a PNG" in client.post("/v1/messages", json=body).text


def test_a_later_turn_neither_decodes_nor_encodes_a_picture_again(client, server, monkeypatch):
    messages = [{"role": "user", "content": [image_part(noise(44, 44, seed=9))]}]
    before, encoder = chat(client, messages=messages), server.engines["seeing"]._core.encoder
    monkeypatch.setattr(Image, "open", None)
    encoded, messages = encoder.encoded, [*messages, {"role": "assistant", "content": text_of(before)}]
    for fields in {}, {"cache_prompt": False}:
        assert text_of(chat(client, messages=[*messages, {"role": "user", "content": "And?"}], **fields))
    assert encoder.encoded == encoded


@pytest.mark.parametrize("truncation", ["auto", "shift"])
def test_old_pictures_go_out_of_sight(client, truncation):
    turns = [
        [{"role": "user", "content": [image_part(noise(40, 30, n))]}, {"role": "assistant", "content": "Ah"}]
        for n in range(6)
    ]
    messages = [*(each for turn in turns for each in turn), {"role": "user", "content": "So?"}]
    assert error_of(chat(client, messages=messages, n_ctx=128))["code"] == "context_length_exceeded"
    assert (
        chat(client, messages=messages, n_ctx=128, truncation=truncation).json()["slotwise"][
            "truncated_tokens"
        ]
        > 100
    )


def test_typed_image_tokens_stay_text(client):
    assert text_of(chat(client, {"type": "text", "text": "<open><image><close>"}, image_part(PICTURE)))


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(PICTURE.rotate(90, expand=True), "PNG", exif=exif)


def _clear_in_one_corner():
    pixels = np.dstack([np.array(PICTURE), np.full((30, 40), 255, np.uint8)])
    pixels[:9, :9] = 0
    expected = np.array(PICTURE)
    expected[:9, :9] = 255
    return file_of(Image.fromarray(pixels)), expected


GREY = PICTURE.convert("L")
SAVED = {
    "rotated by a phone": (_turned(), PICTURE),
    "transparent": _clear_in_one_corner(),
    "WebP": (file_of(PICTURE, "WEBP", lossless=True), PICTURE),
    "animated GIF": (
        file_of(GREY, "GIF", save_all=True, append_images=[GREY.rotate(90)]),
        GREY.convert("RGB"),
    ),
    "16-bit grey": (file_of(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY.convert("RGB")),
    "CMYK JPEG": (
        file_of(Image.new("CMYK", (40, 30), (0, 255, 255, 0)), "JPEG"),
        Image.new("RGB", (40, 30), "red"),
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    data, expected = SAVED[name]
    assert decoding.measure(data) == (40, 30)
    np.testing.assert_allclose(np.array(decoding.decode(data), int), np.array(expected, int), atol=1)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        (data_url(file_of(PICTURE)[:900]), "is damaged"),
        (data_url(file_of(PICTURE, "JPEG")[:900]), "is damaged"),
        (data_url(file_of(PICTURE, "BMP")), "is not a PNG, JPEG, WebP or GIF"),
        (data_url(file_of(Image.new("1", (9000, 8000)))[:200]), "has over 64,000,000 pixels"),
        (data_url(Image.new("1", (2010, 10))), "is over 200 times as long"),
        ("data:image/png,plain", "is not a data: URL in base64"),
        ("data:image/png;base64,é", "is not a data: URL in base64"),
        ("file:///picture.png", "is at 'file://'"),
    ],
    ids=range(8),
)
def test_a_bad_picture_is_a_400_that_names_its_place(client, url, problem):
    error = error_of(chat(client, image_part(PICTURE), url_part(url)))
    assert error["param"] == "messages[0].content[1]"
    assert problem in error["message"].replace('"', "'")


def test_limits_on_count_and_bytes(client):
    assert "64 pictures, not 65" in error_of(chat(client, *[image_part(PICTURE)] * 65))["message"]
    photo = file_of(PICTURE) + bytes(12 * 2**20)
    assert text_of(chat(client, image_part(photo))) == text_of(chat(client, image_part(PICTURE)))
    assert "32 MiB together" in error_of(chat(client, *[image_part(photo)] * 3))["message"]
    for text in ("a" * 9 * 2**20, 'a "b" ' * 2**21):
        assert (
            "Apart from its pictures"
            in error_of(chat(client, {"type": "text", "text": text}), 413)["message"]
        )
    assert error_of(chat(client, image_part(PICTURE), model="plain"))["code"] == "unsupported_content"


def test_urls_are_fetched_from_allowed_hosts_only(client, hosts, monkeypatch):
    allowed, other = hosts
    expected = text_of(chat(client, image_part(PICTURE)))
    assert text_of(chat(client, url_part(f"{allowed.url}/a?to=/b"))) == expected
    for url, problem in (
        (f"{other.url}/a", "not in --allowed-media-hosts"),
        (f"{allowed.url}/a?to={other.url}/a", "not in --allowed-media-hosts"),
        (f"{allowed.url}/a?to=again", "over 3 redirects"),
        (f"{allowed.url}/missing", "status 404"),
        (f"{allowed.url}/huge", "bytes that are left"),
    ):
        assert problem in error_of(chat(client, url_part(url)))["message"]
    monkeypatch.setattr("serve_app.dialects.pictures.FETCH_TIMEOUT_S", 0.2)
    assert "did not arrive" in error_of(chat(client, url_part(f"{allowed.url}/slow")))["message"]
    assert other.asked == []


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Pictures.example/a", True),
        ("https://a.cdn.example:443/a", True),
        ("https://cdn.example/a", False),
        ("https://evilcdn.example/a", False),
        ("https://pictures.example:8443/a", False),
        ("https://pictures.example@other.example/a", False),
        ("ftp://pictures.example/a", False),
    ],
)
def test_which_urls_a_list_of_hosts_allows(url, allowed):
    assert fetching.is_allowed(httpx.URL(url), ["pictures.example", "*.cdn.example"]) == allowed
