"""`slotwise chat`: a conversation in the terminal with a running server."""

import contextlib
import json
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

import httpx
from rich.console import Console

# Removed from the model's output, since escape sequences in it could control the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, /exit or Ctrl-D leaves."


class _Refused(Exception):
    def __init__(self, payload: Any, status: int) -> None:
        error = payload.get("error") if isinstance(payload, dict) else None
        super().__init__(
            error.get("message") if isinstance(error, dict) else f"The server answered {status}."
        )
        self.status = status


def run_chat(
    url: str, model: str | None = None, api_key: str | None = None, system: str | None = None
) -> int:
    """Send each line of input as a message, until the input ends. Returns the exit status."""
    output, notices = (
        Console(highlight=False, soft_wrap=True),
        Console(stderr=True, highlight=False, soft_wrap=True),
    )
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        notices.out(_HELP, style="dim")

    opening = [{"role": "system", "content": system}] if system else []
    messages, status = list(opening), 0
    address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(headers=headers, timeout=httpx.Timeout(None, connect=10)) as client:
        for line in _lines("> " if interactive else ""):
            if line == "/clear":
                messages = list(opening)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            body = {"model": model, "messages": asked, "stream": True, "truncation": "shift"}
            try:
                answer = _print_answer(_chunks(client, address, body), output, notices)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                notices.out(f"Cannot reach {address}: {error}", style="red")
                return 1
            except _Refused as refusal:
                notices.out(_printable(str(refusal)), style="red")
                if refusal.status in (401, 403, 404):  # every later message would be refused too
                    return 1
                status = 0 if interactive else 1
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]
    return status


def _lines(prompt: str) -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input(prompt).strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _chunks(
    client: httpx.Client, address: str, body: dict[str, Any]
) -> Generator[dict[str, Any], None, None]:
    with client.stream("POST", f"{address}/v1/chat/completions", json=body) as response:
        if response.status_code != 200:
            is_json = "json" in response.headers.get("content-type", "")
            raise _Refused(json.loads(response.read()) if is_json else None, response.status_code)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise _Refused(chunk, response.status_code)
                yield chunk


def _print_answer(chunks: Generator[dict[str, Any], None, None], output: Console, notices: Console) -> str:
    """Print an answer as it streams, and return it. Ctrl-C ends the request and keeps the text so far."""
    answer, summary, thinking = "", "stopped", False
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(chunks):
        for chunk in chunks:
            for delta in (choice["delta"] for choice in chunk["choices"]):
                if thought := delta.get("reasoning_content"):
                    notices.out(_printable(thought), end="", style="dim italic")
                    thinking = True
                if text := delta.get("content"):
                    if thinking and not answer:
                        notices.out("")
                    output.out(_printable(text), end="")
                    answer += text
            if "slotwise" in chunk:
                timings, reason = chunk["timings"], chunk["slotwise"]["stop_reason"]
                summary = f"{timings['predicted_n']} tokens, {timings['predicted_per_second']:.0f} a second"
                summary += "" if reason in ("eos", "stop") else f", cut short by {reason}"
    output.out("")
    notices.out(f"({summary})", style="dim")
    return answer


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)
