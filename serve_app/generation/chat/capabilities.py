"""What a chat template can write and what it loses, found by rendering probes with it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from serve_app.generation.chat.derivation import derive_calls, derive_thought, written_calls
from serve_app.generation.chat.formats import (
    CALL_ID,
    CHANNEL,
    GENERIC,
    GRANITE,
    HARMONY,
    HARMONY_THOUGHT,
    MESSAGE,
    CallFormat,
    ThoughtFormat,
)
from serve_app.generation.chat.messages import Message, with_thought_block, with_thought_fields
from serve_app.generation.chat.probes import (
    ANSWER,
    ARGUMENTS,
    DESCRIPTION,
    KEYS,
    NAMES,
    QUESTION,
    RESULT,
    RULES,
    THOUGHT,
    USER,
    Prober,
    said,
    tool,
)

EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
_SCHEMA_KEYWORDS = ("type", "description", "properties", "required", "nullable")


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolSupport:
    """How a template handles tools. The defaults are for one that knows none."""

    format: CallFormat = GENERIC
    example: str = GENERIC.write([EXAMPLE_CALL])
    lists_tools: bool = False
    needs_whole_tools: bool = False  # it fails on a tool without a description or parameters
    fails_on_null_type: bool = False
    follows_references: bool = True  # it shows what a `$ref` points to
    hidden_parameters: tuple[str, ...] = ()  # it takes parameters of these names for keywords
    writes_calls: bool = False
    writes_text_before_calls: bool = False
    arguments_as_text: bool = False
    needs_short_ids: bool = False
    writes_results: bool = False
    takes_user_after_result: bool = True  # it neither refuses that, nor leaves the turn before it open


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    thought: ThoughtFormat | None
    thought_in_block: bool  # it reads a thought from a part of the content, and not from a field
    thinking_switch: str | None  # the variable that turns thinking on and off
    tools: ToolSupport
    takes_system: bool
    system_needs_last_user: bool  # it writes the system prompt only into a final user turn
    takes_later_system: bool
    takes_repeated_roles: bool
    answer_frame: tuple[str, str]  # what it writes before and after the text of an assistant's turn


def probe_template(apply: Callable[..., str], source: str, ends: Collection[str] = ()) -> Capabilities:
    """`apply` renders messages with the template in `source`, and `ends` are the tokens that end a reply."""
    probers = [Prober(apply, ends, as_text) for as_text in (False, True)]
    prober = next((each for each in probers if _writes_arguments(each)), probers[0])

    answer, system = said("assistant", ANSWER), said("system", RULES)
    thinking = answer | {"reasoning_content": THOUGHT}
    calling = prober.calling(ARGUMENTS, reasoning_content=THOUGHT)
    turns = [with_thought_fields(thinking), with_thought_fields(calling), with_thought_block(thinking)]
    by_field, by_call, by_block = (THOUGHT in prober.reply(turn) for turn in turns)
    harmony = CHANNEL in source and MESSAGE in source
    thought = (
        HARMONY_THOUGHT if harmony else derive_thought(prober, turns[: 2 + _reads_blocks(prober)], source)
    )
    before, _, after = prober.render(USER, answer).partition(ANSWER)
    switches = (
        name
        for name in ("enable_thinking", "thinking")
        if len(
            {
                prober.render(USER, tools=None, add_generation_prompt=True, **{name: on})
                for on in (True, False)
            }
        )
        > 1
    )
    return Capabilities(
        thought=thought,
        thought_in_block=by_block and not (by_field or by_call) and _reads_blocks(prober),
        thinking_switch=next(switches, None),
        tools=_probe_tools(prober, thought, source),
        takes_system=prober.shows([RULES], system, USER),
        system_needs_last_user=not prober.shows([RULES], system, USER, answer),
        takes_later_system=prober.shows([RULES, RESULT], system, USER, answer, said("system", RESULT), USER),
        takes_repeated_roles=prober.shows([ANSWER], USER, USER, answer, answer, USER),
        answer_frame=(before.removeprefix(prober.render(USER)), after),
    )


def _writes_arguments(prober: Prober) -> bool:
    """A template that expects the arguments as text fails on an object, or prints it as Python does."""
    text = prober.reply(prober.calling(ARGUMENTS))
    return KEYS[0] in text and f"'{KEYS[0]}'" not in text


def _reads_blocks(prober: Prober) -> bool:
    """A template that knows no parts of content prints the list that holds them."""
    text = prober.reply(said("assistant", [{"type": "text", "text": ANSWER}]))
    return ANSWER in text and "'type'" not in text and '"type"' not in text


def _probe_tools(prober: Prober, thought: ThoughtFormat | None, source: str) -> ToolSupport:
    form = HARMONY if thought is HARMONY_THOUGHT else derive_calls(prober, thought, source)
    lists_tools = prober.shows(NAMES, USER)
    call, result = prober.calling(ARGUMENTS), said("tool", RESULT, tool_call_id=CALL_ID, name=NAMES[0])
    # DeepSeek R1's template opens only the first turn of calls, so we write them all for it.
    later_turn = prober.render(USER, call, result, said("assistant", ANSWER), USER, call).rpartition(
        QUESTION
    )[2]
    opens_once = (
        form and form.has_json_arguments and not form.bare and later_turn and form.opener not in later_turn
    )
    writes_calls = form is not None and not opens_once
    if not form and lists_tools and GRANITE.opener in source:
        form = GRANITE
    if not form:
        return ToolSupport()

    before_call = prober.reply(call | {"content": ANSWER}).rpartition(KEYS[0])[0]
    example = written_calls(prober, thought, prober.calling({"argument_name": "value"}))
    bare_tool = {"type": "function", "function": {"name": NAMES[0]}}
    shows_parameter = {
        key: prober.shows([DESCRIPTION], USER, tools=[tool("f", [key])]) for key in ("a", *_SCHEMA_KEYWORDS)
    }
    return ToolSupport(
        format=form,
        example=example.replace(NAMES[0], "function_name") if writes_calls else form.write([EXAMPLE_CALL]),
        lists_tools=lists_tools,
        needs_whole_tools=not prober.shows(NAMES[:1], USER, tools=[bare_tool]),
        fails_on_null_type=not prober.shows(
            NAMES[:1], USER, tools=[_tool_taking({"type": ["string", "null"]})]
        ),
        follows_references=prober.shows([RESULT], USER, tools=[_tool_taking({"$ref": "#/$defs/a"})]),
        hidden_parameters=tuple(
            key for key, shown in shows_parameter.items() if shows_parameter["a"] > shown
        ),
        writes_calls=writes_calls,
        # Harmony's template would write the text as a thought, and drop it later.
        writes_text_before_calls=ANSWER in before_call and not form.channels,
        arguments_as_text=prober.arguments_as_text,
        needs_short_ids=not prober.render(USER, prober.calling(ARGUMENTS, call_id="call_1")),
        writes_results=prober.shows([RESULT], USER, call, result),
        takes_user_after_result=_takes_user_after(prober, call, result),
    )


def _tool_taking(schema: dict[str, Any]) -> dict[str, Any]:
    definition = tool(NAMES[0])
    definition["function"]["parameters"] |= {
        "properties": {KEYS[0]: schema | {"description": DESCRIPTION}},
        "$defs": {"a": {"type": "string", "enum": [RESULT]}},
    }
    return definition


def _takes_user_after(prober: Prober, call: Message, result: Message) -> bool:
    """Gemma 4's results stand within the model's turn, which its template ends only after an answer."""
    _, found, between = prober.render(USER, call, result, USER).rpartition(QUESTION)[0].partition(RESULT)
    turn_end = prober.render(USER).rpartition(QUESTION)[2].strip()
    ends_all_turns = prober.render(USER, said("assistant", ANSWER)).rstrip().endswith(turn_end)
    return bool(found) and (turn_end in between or not ends_all_turns)
