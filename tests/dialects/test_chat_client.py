"""`slotwise chat`"""

import io

import pytest

from model_runtime.request import Finish
from serve_app.cli.chat_client import run_chat
from tests.servers import free_port


@pytest.fixture
def type_in(monkeypatch):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def test_the_conversation_grows_until_it_is_cleared(server, scripted, type_in, capsys):
    scripted.text = "<think>Hm.</think>[bold]Hi\x1b[2J"
    type_in("one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    assert run_chat(f"{server.url}/v1/", "scripted", None, "Rules") == 0

    def turns(request):
        body = {"model": "scripted", "tokens": request.prompt}
        text = server.client.post("/detokenize", json=body).json()["content"]
        return [word for word in ("Rules", "one", "Hi", "two", "three") if word in text]

    assert list(map(turns, scripted.requests)) == [
        ["Rules", "one"],
        ["Rules", "one", "Hi", "two"],
        ["Rules", "three"],
    ]
    printed = capsys.readouterr()
    assert printed.out == "[bold]Hi[2J\n" * 3
    assert "Hm." in printed.err


def test_failures_are_one_line_and_a_status(server, scripted, type_in, capsys):
    scripted.finish = Finish(reason="error", error="the logits are NaN")
    for url, model, words in [
        (server.url, "scripted", "the logits are NaN"),
        (server.url, "absent", "does not exist"),
        (f"127.0.0.1:{free_port()}", None, "Cannot reach"),
    ]:
        type_in("Hello\n")
        assert run_chat(url, model, None, None) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
