"""The grammar of an answer that may hold a thought, tool calls or JSON, in the model's own format."""

from collections.abc import Mapping

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar
from serve_app.generation.chat.argument_grammar import arguments_rule
from serve_app.generation.chat.conversation import Conversation
from serve_app.generation.chat.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY_THOUGHT,
    MESSAGE,
    NEXT_MESSAGE,
    RECIPIENT,
    THINK,
    CallFormat,
    escaped,
    lenient_regex,
)
from serve_app.generation.chat.lark import ANY, Rules, either, literal
from serve_app.generation.chat.reply import ReplyShape, Thinking
from serve_app.generation.chat.schemas import StepLimit, argument_types
from serve_app.generation.chat.tools import ToolUse

_SPACE = r"\n{1,2}"  # between the parts of a reply


def shape_reply(
    conversation: Conversation, thinking: Thinking, own: Grammar | None, param: str
) -> tuple[ReplyShape, Grammar | None]:
    """What the reply parser should expect, and the grammar that ensures it, if one is needed.

    `own` is the request's grammar, which the new one replaces, and `param` is its field.
    """
    use, template = conversation.tools, conversation.template
    if own and use.allowed and own.kind != "json_schema":
        raise InvalidRequest(
            f'`{param}` cannot be combined with `tools`, unless `tool_choice` is "none".', param
        )
    calls = conversation.call_format if use.allowed else None
    if calls and calls.channels and thinking == "never":  # the prompt ends within the final message
        if use.required:
            message = "This model cannot call a tool within a message that it continues."
            raise InvalidRequest(message, "tool_choice")
        calls = None
    if not calls and thinking == "never":
        return ReplyShape(), None
    steps = StepLimit()
    types = {t.name: argument_types(t.parameters, steps) for t in use.allowed if calls and calls.tags}
    shape = ReplyShape(thinking, calls, not own, template.thought or THINK, types)
    if not (calls or own):
        return shape, None
    return shape, Grammar("lark", reply_grammar(shape, use, own.source if own else None, template.marker_ids))


def reply_grammar(shape: ReplyShape, use: ToolUse, schema: str | None, marker_ids: Mapping[str, int]) -> str:
    """`marker_ids` holds the markers that are single tokens; others are spelled out as text."""
    rules = Rules(marker_ids)
    answer_json = rules.rule(f"%json {schema}") if schema and not use.required else None
    if shape.has_channels:
        return rules.source(_harmony(rules, shape, use, answer_json))

    answers = []
    if answer_json:
        answers.append(answer_json if shape.thinking == "never" else f"/{_SPACE}/? {answer_json}")
    if shape.calls:
        answers += _answers_with_calls(rules, shape, use, may_be_text=not (use.required or schema))
    thought = ""
    if shape.thinking != "never":
        thought = rules.until(shape.thought.closer)
    if shape.thinking == "may":
        thought = f"({_spaced(rules, shape.thought.opener)} {thought})?"
    return rules.source(f"{thought} {either(answers)}")


def _spaced(rules: Rules, text: str) -> str:
    """`text` after optional line breaks, in a form that the lexer can tell from free text."""
    head, rest = rules.split(text)
    return f"/(?:{_SPACE})?{escaped(head)}/ {rules.text(rest)}" if head else f"/{_SPACE}/? {rules.text(rest)}"


def _answers_with_calls(rules: Rules, shape: ReplyShape, use: ToolUse, *, may_be_text: bool) -> list[str]:
    form = shape.calls
    assert form
    calls, opening = _calls(rules, form, use), form.parts(form.after_opener)
    after_opener = f"{rules.sequence(opening)} {calls}"
    answers = []
    # Text holds nothing in which the parser would find a marker, so that the two never disagree.
    excluded = [rf"\s*{escaped(shape.thought.opener)}{ANY}"] if shape.thinking == "may" else []
    if form.bare:
        bare_opening = lenient_regex(opening)
        answers.append(f"{rules.terminal(f'/{bare_opening}/ & /(?s:.{{0,128}})/')} {calls}")
        excluded.append(rf"\s*{bare_opening}{ANY}")
    if not may_be_text:
        return answers + [f"{_spaced(rules, form.opener)} {after_opener}"] * bool(form.opener)

    head, rest = rules.split(form.opener)
    if rest and not head:
        excluded.append(f"{ANY}{escaped(form.opener)}{ANY}")
    text = rules.terminal(" & ".join([f"/{ANY}/", *(f"~/{pattern}/" for pattern in excluded)]))
    if form.opener:
        before = rules.rule(f"{text} {literal(head)}", options="[lazy]") if head else text
        answers.append(f"{before} {rules.text(rest)} {after_opener}")
    return [text, *answers]


def _calls(rules: Rules, form: CallFormat, use: ToolUse) -> str:
    """From the first call's name to the end of the last call."""
    after_name = rules.rule(rules.sequence(form.parts(form.after_name))) if form.after_name else ""
    named = (f"{literal(tool.name)} {after_name} {arguments_rule(rules, form, tool)}" for tool in use.allowed)
    call = rules.rule(f"{either(named)} {rules.sequence(form.parts(form.after_arguments))}")
    further = ""
    if form.separator is not None and use.parallel:
        further = f"({rules.sequence(form.parts(form.separator))} {call})*"
    return rules.rule(f"{call} {further} {rules.sequence(form.parts(form.closing))}")


def _harmony(rules: Rules, shape: ReplyShape, use: ToolUse, answer_json: str | None) -> str:
    """A thought, and then an answer or one call, which a message to the user may precede."""
    text, next_message = rules.text, rules.text(NEXT_MESSAGE)
    json_header = rules.rule(f'(" "? ({text(CONSTRAIN)} " "?)? "json")? {text(MESSAGE)}')
    answers = []
    if answer_json:
        answers.append(f"{text(CHANNEL + 'final')} {json_header} {answer_json}")
    if shape.calls:
        commentary, calls = text(CHANNEL + "commentary"), []
        for tool in use.allowed:
            recipient = f"{text(RECIPIENT)} {literal(tool.name)}"
            header = either([f"{recipient} {commentary}", f"{commentary} {recipient}"])
            calls.append(f"{header} {json_header} {arguments_rule(rules, shape.calls, tool)}")
        preamble = ""
        if not (use.required or answer_json):
            answers.append(f"{text(HARMONY_THOUGHT.answer_opener)} /{ANY}/")
            preamble = f"({commentary} {text(MESSAGE)} {rules.until(END)} {next_message})?"
        answers.append(f"{preamble} {either(calls)}")
    thought = f"{text(HARMONY_THOUGHT.opener)} {rules.until(END)} {next_message}"
    return f"({thought})? {either(answers)}"
