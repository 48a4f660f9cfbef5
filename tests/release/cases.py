"""The requests to record for a release. Tests read them from the fixtures, not from here.

A case has a `route` and may have a JSON `body` or `raw` text, `headers`, a `key`, and the `server` to ask.
`pin` lists fields whose values are pinned too, `times` repeats it, and `busy` runs it beside a long stream.
`only` is a pattern for the fields to keep, where other cases pin the rest.
The weights are random, so a case that needs certain output forces it with a grammar or a bias.
"""

CHAT, COMPLETIONS, LLAMA = "POST /v1/chat/completions", "POST /v1/completions", "POST /completion"
TRITON, EMBEDDINGS = "POST /v2/models/tiny/generate", "POST /v1/embeddings"
HELLO = {"role": "user", "content": "Hello"}
PROMPTS = {
    CHAT: {"messages": [HELLO]},
    COMPLETIONS: {"prompt": "Hello"},
    LLAMA: {"prompt": "Hello"},
    TRITON: {"text_input": "Hello"},
}
LETTERS = {"regex": "[a-z]{200}", "max_tokens": 4, "seed": 1}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"const": "Oslo"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": SCHEMA}}
ONE_CALL = {"parallel_tool_calls": False, "max_tokens": 200, "temperature": 0}
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
# A valid value for each setting that is not its default. A setting that is missing here stops the recording.
SETTINGS = {
    "preset": "llama.cpp", "samplers": ["top_k", "temperature"], "seed": 7, "temperature": 0.5,
    "dynatemp_range": 0.25, "dynatemp_exponent": 2.0, "top_k": 5, "top_p": 0.5, "min_p": 0.25,
    "typical_p": 0.5, "tfs_z": 0.5, "top_n_sigma": 2.0, "xtc_probability": 0.5, "xtc_threshold": 0.25,
    "min_keep": 2, "repeat_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5,
    "repeat_last_n": 8, "dry_multiplier": 0.5, "dry_base": 2.0, "dry_allowed_length": 3,
    "dry_penalty_last_n": 8, "dry_sequence_breakers": ["x"], "mirostat": 2, "mirostat_tau": 3.0,
    "mirostat_eta": 0.5, "logit_bias": [[5, 1.5]], "bad_words": ["x"], "ignore_eos": True, "min_tokens": 1,
    "grammar": 'root ::= "yes"', "max_tokens": 3, "stop": ["END"], "n": 2, "top_logprobs": 2,
    "post_sampling_probs": True, "return_tokens": True, "n_ctx": 256, "context_shift": False, "n_keep": 2,
    "n_discard": 16, "max_shifts": 3, "loop_guard": False, "truncation": "auto", "grp_attn_n": 2,
    "grp_attn_w": 64, "cache_prompt": False, "cache_salt": "salt",
}  # fmt: skip
OTHER_FORMS = [
    ("grammar", {"regex": "yes"}),
    ("grammar", {"json_schema": SCHEMA}),
    ("grammar", {"json_schema": '{"type": "integer"}'}),
    ("grammar", {"grammar": '%llguidance {}\nstart: "yes"'}),
    ("grammar", {"response_format": {"type": "text"}}),
    ("grammar", {"response_format": {"type": "json_object"}}),
    ("grammar", {"response_format": {"type": "json_object", "schema": SCHEMA}}),
    ("grammar", {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}),
    ("top_logprobs", {"logprobs": 2}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 2}),
    ("top_logprobs", {"logprobs": False}),
    ("logit_bias", {"logit_bias": {"5": -100}}),
    ("logit_bias", {"logit_bias": [["ab", False]]}),
    ("samplers", {"samplers": "top_k;temperature"}),
    ("samplers", {"samplers": "kt"}),
    ("stop", {"stop": "END"}),
    ("stop", {"stop": ""}),
    ("top_k", {"top_k": 5.0}),
    ("top_k", {"top_k": None}),
    ("temperature", {"temperature": 0, "temp": 0}),
    ("max_tokens", {"max_tokens": -1}),
]
INERT = (
    "user store metadata service_tier safety_identifier prediction verbosity moderation prompt_cache_key "
    "prompt_cache_retention prompt_cache_options id_slot slot_id n_indent n_cache_reuse penalize_nl "
    "t_max_predict_ms timings_per_token return_progress pad_id end_id length_penalty"
)


def ask(route, fields, stream=False, **case):
    body = PROMPTS.get(route, {}) | fields
    if stream and route == TRITON:
        route += "_stream"
    elif stream:
        body["stream"] = True
    return {"route": route, "body": body, **case}


def _generations():
    for route in PROMPTS:
        yield route, LETTERS
        yield route, LETTERS | {"n": 2, "logprobs": True, "top_logprobs": 2, "return_tokens": True}
        yield route, LETTERS | {"top_p": 0.5, "samplers": ["top_k"], "store": True, "no_such_field": 1}
        yield route, LETTERS | {"n_ctx": 64, "n_keep": 1000, "max_tokens": 70, "loop_guard": False}
        yield route, {"regex": "yes", "max_tokens": 9}
        yield route, {"regex": "one two", "stop": " tw", "max_tokens": 9}
    for choice in ("required", NAMED):
        yield CHAT, {"tools": [TOOL], "tool_choice": choice, **ONE_CALL}
    yield CHAT, {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": [["a", 100]]}
    yield CHAT, LETTERS | {"stream_options": {"include_usage": True}}
    yield COMPLETIONS, LETTERS | {"stream_options": {"include_usage": True}}
    yield COMPLETIONS, LETTERS | {"echo": True, "logprobs": 1}
    yield COMPLETIONS, LETTERS | {"prompt": ["Hello", [5, 6], [5, "mixed"]], "best_of": 1}
    yield LLAMA, LETTERS | {"n_probs": 2, "post_sampling_probs": True}
    yield LLAMA, LETTERS | {"response_fields": ["content", "generation_settings/n_predict"]}
    yield TRITON, {"parameters": LETTERS | {"return_log_probs": True}, "id": "mine", "beam_width": 1}
    yield TRITON, {"sampling_parameters": LETTERS, "exclude_input_in_output": False}


def answers():
    """Requests that succeed, with the types of all their fields."""
    yield from (ask(route, fields, stream) for route, fields in _generations() for stream in (False, True))
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}, "Be right."]},
        HELLO | {"name": "ann"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
        {"role": "assistant", "refusal": "No."},
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    for fields in (
        LETTERS
        | {"messages": history, "tools": [TOOL], "tool_choice": "none", "add_generation_prompt": True},
        LETTERS | {"messages": history, "continue_final_message": True},
        LETTERS | {"reasoning_effort": "none", "reasoning_format": "none", "modalities": ["text"]},
        LETTERS | {"messages": [HELLO] * 20, "n_ctx": 128, "truncation": "auto"},
        LETTERS | {"model": "tuned", "functions": [], "audio": None},
        {"tools": [TOOL], "tool_choice": allowed, **ONE_CALL},
    ):
        yield ask(CHAT, fields)
    yield ask(COMPLETIONS, {"echo": True, "logprobs": 1, "max_tokens": 0}, pin=["choices[].text"])
    yield ask(CHAT, LETTERS | {"max_tokens": 99}, key="acme")
    yield ask(CHAT, LETTERS | dict.fromkeys(INERT.split(), 1) | {"model": "any"}, server="open")
    yield ask(CHAT, LETTERS, server="open", headers={"origin": "https://app.example"})
    yield ask(EMBEDDINGS, {"input": "Hello"})
    yield ask(
        EMBEDDINGS, {"input": ["a", "b"], "model": "embedder", "encoding_format": "base64", "user": "a"}
    )
    yield ask(EMBEDDINGS, {"input": [[5, 6]], "dimensions": 8, "encoding_format": "float"})
    yield ask("POST /tokenize", {"content": "Hi<|im_end|>", "add_special": True}, pin=["tokens"])
    yield ask("POST /tokenize", {"content": "<|im_end|>", "parse_special": False}, pin=["tokens"])
    yield ask("POST /tokenize", {"content": "Hé", "with_pieces": True, "model": "tiny"}, pin=["tokens"])
    yield ask("POST /detokenize", {"tokens": [39, 72]}, pin=["content"])
    yield ask("POST /apply-template", {"messages": history, "tools": [TOOL]}, pin=["prompt"])
    for path in ("/v1/models", "/v1/models/tiny", "/v1/models/tuned", "/props?model=tiny", "/metrics"):
        yield {"route": f"GET {path}"}
    # Every default but the list of stages, which may grow.
    yield {"route": "GET /props", "pin": ["default_generation_settings"], "only": r"(?!.*\.samplers).*"}
    yield from ({"route": f"GET {path}", "key": None} for path in ("/health", "/livez", "/"))
    yield from ({"route": f"GET {path}", "busy": True} for path in ("/slots", "/status"))
    yield {"route": "GET /openapi.json", "only": r"openapi|info|paths(\./[^.]*(\.get|\.post)?)?"}
    preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
    yield {"route": "OPTIONS /v1/chat/completions", "server": "open", "headers": preflight}


def settings(spellings):
    """Each spelling on each route. `/completion` reports the value in force, and the others `ignored`."""
    forms = [(name, {spelling: SETTINGS[name]}) for name in spellings for spelling in spellings[name]]
    shown = {"top_logprobs": ["n_probs"], "grammar": ["grammar", "regex", "json_schema"]}
    for name, fields in (*forms, *OTHER_FORMS):
        prefix = "[]." if name == "n" else ""  # several choices come as a list
        pin = [f"{prefix}generation_settings.{key}" for key in shown.get(name, [name])]
        only = rf".*(slotwise\.ignored|generation_settings\.({'|'.join(shown.get(name, [name]))}))(\[\])*"
        yield ask(LLAMA, fields, pin=pin, only=only)
        yield from (ask(route, fields, only=only) for route in (CHAT, COMPLETIONS, TRITON))


def errors(spellings):
    """Requests that are refused."""
    wrong = [
        {"top_p": 2}, {"temperature": "1"}, {"temperature": True}, {"top_k": 1.5},
        {"temperature": float("nan")}, {"ignore_eos": 1}, {"seed": 2**64}, {"n": 0}, {"n": 257},
        {"max_tokens": -2}, {"top_logprobs": 21}, {"n_probs": 2, "logprobs": False}, {"preset": "other"},
        {"temperature": 1, "temp": 2}, {"max_tokens": 1, "n_predict": 2}, {"samplers": ["other"]},
        {"stop": ["a"] * 65}, {"stop": "a" * 257}, {"stop": [1]}, {"logit_bias": {"99999": 1}},
        {"logit_bias": [[1]]}, {"regex": "("}, {"grammar": "root ::= ("},
        {"regex": "a", "json_schema": SCHEMA}, {"json_schema": {"type": "other"}}, {"json_schema": "{"},
        {"response_format": {"type": "other"}}, {"response_format": {"type": "json_schema"}},
        {"regex": "a", "logit_bias": [["a", False]]}, {"n_ctx": 4}, {"stream": "yes"},
    ]  # fmt: skip
    for route, prompt in PROMPTS.items():
        (field,) = prompt
        yield from (ask(route, fields) for fields in wrong)
        yield from (ask(route, {field: value}) for value in (None, 5, [], {}))
        long = [HELLO] * 9 if route == CHAT else "a" * 99
        yield from (ask(route, {field: long, "n_ctx": 32}, stream) for stream in (False, True))
        yield ask(route, {"no_such_field": 1}, server="open")
        yield from ({"route": route, "raw": raw} for raw in ("", "{", "[]", '{"a":' * 70 + "1" + "}" * 70))
        yield from (ask(route, {}, key=key) for key in (None, "wrong", "expired", "scraper"))
    for index, spelling in enumerate(spelling for names in spellings.values() for spelling in names):
        yield ask(list(PROMPTS)[index % len(PROMPTS)], {spelling: [{}]})
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [
        5, {"content": "a"}, {"role": "other", "content": "a"}, {"role": "user"}, HELLO | {"content": 5},
        HELLO | {"content": [image]}, HELLO | {"content": [{"type": "text"}]}, HELLO | {"content": [5]},
        HELLO | {"name": 5}, HELLO | {"images": ["a"]}, {"role": "assistant", "tool_calls": [{}]},
        {"role": "assistant", "tool_calls": [{"function": {}}]}, HELLO | {"function_call": NAMED},
    ]  # fmt: skip
    strict = {"name": "a", "strict": True, "parameters": {"type": "array", "uniqueItems": True}}
    tools = [5, {}, TOOL | {"type": "custom"}, {"function": {"name": "a b"}}, {"function": strict}]
    by_route = {
        CHAT: [
            *({"messages": [HELLO, message]} for message in messages), *({"tools": [tool]} for tool in tools),
            {"tools": 5}, {"tools": [TOOL, TOOL]}, {"tools": [TOOL], "regex": "a"}, {"tool_choice": "other"},
            {"tool_choice": "required"}, {"tool_choice": NAMED}, {"tool_choice": {"type": "allowed_tools"}},
            {"parallel_tool_calls": 1}, {"functions": [NAMED]}, {"function_call": "auto"},
            {"audio": {"a": 1}},
            {"modalities": ["audio"]}, {"web_search_options": {"a": 1}}, {"reasoning_format": "other"},
            {"chat_template_kwargs": 5}, {"continue_final_message": 5}, {"stream_options": 5, "stream": True},
            {"stream_options": {"include_usage": 5}, "stream": True}, {"model": 5}, {"model": "other"},
            {"model": "embedder"},
        ],
        COMPLETIONS: [
            {"suffix": "a"}, {"best_of": 2}, {"echo": 5}, {"prompt": [99999]}, {"prompt": [-1]},
            {"prompt": ["a", "b"], "n": 200}, {"prompt": ["a"] * 257}, {"model": "other"},
        ],
        LLAMA: [{"image_data": [1]}, {"lora": [1]}, {"response_fields": [5]}, {"model": "other"}],
        TRITON: [
            {"beam_width": 2}, {"image_input": "a"}, {"id": 5}, {"id": "a" * 257}, {"parameters": 5},
            {"parameters": {"top_p": 2}}, {"parameters": {"seed": 1}, "seed": 2}, {"return_log_probs": 5},
        ],
        "POST /v2/models/other/generate": [{"text_input": "a"}],
        EMBEDDINGS: [
            {}, *({"input": value} for value in (5, "", [], ["a", [5]], [99999], "a" * 1100)),
            *({"input": "a", "dimensions": value} for value in (0, 65, "8")),
            {"input": "a", "encoding_format": "other"}, {"input": "a", "model": "tiny"},
        ],
        "POST /tokenize": [{}, {"content": 5}, {"content": "a", "with_pieces": 5}],
        "POST /detokenize": [{}, {"tokens": "a"}, {"tokens": [99999]}, {"tokens": ["a"]}],
        "POST /apply-template": [{}, {"messages": []}],
    }  # fmt: skip
    yield from (ask(route, fields) for route, bodies in by_route.items() for fields in bodies)
    for path in ("/v1/models/other", "/props?model=other", "/other", "/completion", "/v1/models/"):
        yield {"route": f"GET {path}"}
    yield {"route": "GET /metrics", "key": "acme"}
    yield ask(CHAT, {"model": "embedder"}, key="acme")
    yield ask(CHAT, {}, key="frugal", times=2)
    yield ask(CHAT, {}, headers={"content-encoding": "gzip"})
    yield ask(CHAT, {}, server="open", headers={"host": "other.example"})
    yield ask(CHAT, {}, server="open", headers={"origin": "https://other.example"})


def billed():
    """Requests whose usage records are kept."""
    uncached = LETTERS | {"cache_prompt": False}
    yield ask(CHAT, uncached)
    yield ask(COMPLETIONS, uncached | {"model": "tuned", "n": 2}, stream=True, key="acme")
    yield ask(LLAMA, uncached | {"n_ctx": 32, "max_tokens": 40, "loop_guard": False})
    yield ask(TRITON, {"regex": "yes", "max_tokens": 9, "cache_prompt": False})
    yield ask(EMBEDDINGS, {"input": ["one", "two"]})
