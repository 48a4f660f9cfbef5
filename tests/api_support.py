"""One way to ask every dialect, and stand-ins for what a tiny random model cannot do."""

import functools
import json
import math
from dataclasses import dataclass, field

import jsonschema

from model_runtime.request import Delta, Finish
from model_runtime.status import EngineStatus
from tests.resources import shared
from tests.tiny_models import VOCAB_SIZE, write_tiny_model

ROUTES = ("chat", "completions", "llama", "triton")
WAYS = [(route, stream) for route in ROUTES for stream in (False, True)]
CHAT = "/v1/chat/completions"
QUESTION = "What is a special method?"

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["°C", "°F"]}},
            "required": ["city", "unit"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# ChatML with tools and thoughts, in the manner of Qwen3.
THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif open_thought %}<think>\n{% endif %}"
    "{% endif %}"
)
MARKER_IDS = dict(zip(MARKERS, range(VOCAB_SIZE - len(MARKERS), VOCAB_SIZE), strict=True))


def write_thinking_model(folder):
    """A tiny model whose last tokens are MARKERS: added, but as in Qwen not special."""
    write_tiny_model(folder, tokenizer=True)
    description = json.loads((folder / "tokenizer.json").read_text())
    model, first = description["model"], min(MARKER_IDS.values())
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < first}
    model["merges"] = model["merges"][: -len(MARKERS)]
    plain = description["added_tokens"][0] | {"special": False}
    description["added_tokens"] += [plain | {"id": i, "content": text} for text, i in MARKER_IDS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def chatml(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\n")
    blocks = [block for block in response.text.split("\n\n") if block and not block.startswith(":")]
    for index, block in enumerate(blocks):
        if block.startswith("event: "):
            name, blocks[index] = block.removeprefix("event: ").split("\n")
            assert json.loads(blocks[index][6:])["type"] == name
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block[6:]) for block in blocks if block != "data: [DONE]"]


def answer_of(response):
    assert response.status_code == 200, response.text
    return response.json()


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def post(client, route, stream=False, question=QUESTION, model="tiny", **fields):
    """The same prompt in each dialect."""
    if route == "triton":
        path = f"/v2/models/{model}/generate{'_stream' if stream else ''}"
        return client.post(path, content=json.dumps({"text_input": chatml(question), **fields}))
    path = {"chat": CHAT, "completions": "/v1/completions", "llama": "/completion"}[route]
    prompt = {"messages": [user(question)]} if route == "chat" else {"prompt": chatml(question)}
    return client.post(path, content=json.dumps({"model": model, "stream": stream, **prompt, **fields}))


@dataclass
class Answer:
    texts: list
    logprobs: list  # of the first choice
    report: dict
    timings: dict = field(compare=False)


def ask(client, route, stream=False, **fields):
    response = post(client, route, stream, **fields)
    parts = events_of(response) if stream else answer_of(response)
    parts = parts if isinstance(parts, list) else [parts]
    texts, logprobs = {}, []
    for index, text, scores in (piece for part in parts for piece in _pieces(route, part)):
        texts[index] = texts.get(index, "") + text
        logprobs += [score and round(score, 3) for score in scores if index == 0]
    # llama.cpp's dialect reports on each choice; the others on the first, at the very end.
    last = [part for part in parts if part["index"] == 0][-1] if route == "llama" else parts[-1]
    return Answer([texts[index] for index in sorted(texts)], logprobs, last["slotwise"], last["timings"])


def _pieces(route, part):
    if route == "llama":
        entries = part.get("completion_probabilities", [])
        yield (
            part["index"],
            part["content"],
            [e["logprob"] if "logprob" in e else math.log(e["prob"]) for e in entries],
        )
    elif route == "triton" and isinstance(part["text_output"], list):
        for index, text in enumerate(part["text_output"]):
            yield index, text, part["output_log_probs"][index] if "output_log_probs" in part else []
    elif route == "triton":
        yield part.get("index", 0), part["text_output"], part.get("output_log_probs", [])
    else:
        for choice in part["choices"]:
            scores = choice["logprobs"] or {}
            if route == "chat":
                text = choice.get("message", choice.get("delta")).get("content") or ""
                yield choice["index"], text, [entry["logprob"] for entry in scores.get("content", [])]
            else:
                yield choice["index"], choice["text"], scores.get("token_logprobs", [])


def join_chat(chunks):
    """The choices of a streamed chat, put together as a client would."""
    choices = {}
    for part in (choice for chunk in chunks for choice in chunk["choices"]):
        choice = choices.setdefault(
            part["index"], {"message": {"content": None, "refusal": None}, "logprobs": None}
        )
        assert "finish_reason" not in choice, "a chunk came after the last"
        message = choice["message"]
        for key, value in part["delta"].items():
            if key == "tool_calls":
                for call in value:
                    calls = message.setdefault("tool_calls", [])
                    if call["index"] == len(calls):
                        calls.append({name: call[name] for name in ("id", "type", "function")})
                    else:
                        calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
            elif value is not None:
                message[key] = (message.get(key) or "") + value
        if part["logprobs"]:
            choice["logprobs"] = choice["logprobs"] or {"content": [], "refusal": None}
            choice["logprobs"]["content"] += part["logprobs"]["content"]
        if part["finish_reason"]:
            choice |= {"finish_reason": part["finish_reason"], "index": part["index"]}
    return [choices[index] for index in sorted(choices)]


def without_call_ids(choices):
    for call in (call for choice in choices for call in choice["message"].get("tool_calls", ())):
        assert call.pop("id").startswith("call_")
    return choices


@functools.cache
def openai_schema(name):
    document = json.loads(shared("data/openai-schemas.json").read_text())
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", **document})


class ScriptedEngine:
    """Says `text` and ends with `finish`. Without one it stays open until it is cancelled."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.text, self.finish, self.refusal = "", Finish(reason="eos"), None
        self.window, self.refuses_from = 256, 0
        self.requests, self.open, self.cancelled = [], {}, []

    def check(self, request):
        pass

    def submit(self, request, sink):
        if self.refusal and len(self.requests) >= self.refuses_from:
            raise self.refusal
        self.requests.append(request)
        if self.finish is None:
            self.open[request.request_id] = sink
        if self.text or self.finish:
            sink(Delta(0, self.text, (7,), finish=self.finish))

    def cancel(self, request_id):
        self.cancelled.append(request_id)
        self.end(request_id, Finish(reason="cancelled"))

    def end(self, request_id, finish):
        if sink := self.open.pop(request_id, None):
            sink(Delta(0, finish=finish))

    def status(self):
        counts = (
            "free_blocks",
            "cached_blocks",
            "used_blocks",
            "step_age_s",
            "preemptions",
            "sampler_faults",
        )
        return EngineStatus(num_slots=2, slots=(), waiting={}, work={}, **dict.fromkeys(counts, 0))

    def close(self):
        for request_id in list(self.open):
            self.cancel(request_id)
