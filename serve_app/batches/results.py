"""The lines of a batch's output and error files."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from serve_app.http.internal import Response


@dataclass(frozen=True, slots=True)
class Result:
    line: int
    ok: bool  # it belongs in the output file
    text: bytes
    tokens: dict[str, int] = field(default_factory=dict)  # by the names of TOKEN_COUNTS


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a batch's remaining lines are not run."""

    status: Literal["cancelled", "expired", "failed"]
    code: str
    message: str
    interrupts: bool = True  # whether lines that are running end too


def answered(line: int, custom_id: str | None, response: Response) -> Result:
    head = json.dumps({"status_code": response.status, "request_id": response.request_id}).encode()
    whole = b'%b, "body": %b}' % (head[:-1], response.body)
    if error := response.error:
        described = _error(line, error["code"] or error["type"], error["message"], error["param"])
        return Result(line, False, _encode(custom_id, whole, described))
    return Result(line, True, _encode(custom_id, whole, None), _tokens(response.body))


def not_run(line: int, custom_id: str | None, code: str, message: str, param: str | None = None) -> Result:
    return Result(line, False, _encode(custom_id, b"null", _error(line, code, message, param)))


def _error(line: int, code: str, message: str, param: str | None) -> dict[str, Any]:
    return {"code": code, "message": f"Line {line}: {message}", "param": param, "line": line}


def _encode(custom_id: str | None, response: bytes, error: dict[str, Any] | None) -> bytes:
    """The response is put in as it is: it can be many megabytes."""
    head = json.dumps({"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": custom_id, "error": error})
    return b'%b, "response": %b}\n' % (head[:-1].encode(), response)


def _tokens(body: bytes) -> dict[str, int]:
    """Parses only the response's `usage`. No string can imitate it, since a string's quotes are escaped."""
    usage, _ = json.JSONDecoder().raw_decode(body[body.rindex(b'"usage":{') + len(b'"usage":') :].decode())
    read, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    return {
        "input_tokens": usage[f"{read}_tokens"],
        "cached_tokens": usage.get(f"{read}_tokens_details", {}).get("cached_tokens", 0),
        "output_tokens": usage.get(f"{written}_tokens", 0),
        "reasoning_tokens": usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0),
    }
