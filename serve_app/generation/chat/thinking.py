"""Whether an answer can begin with a thought, and how long that thought may be."""

from model_runtime.text.thought import ThoughtMarkers
from serve_app.generation.chat.formats import ThoughtFormat
from serve_app.generation.chat.reply import Thinking

# In tokens, for a template that has no use for `reasoning_effort`. Any other effort sets no cap.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384}


def thinking_after(prompt: str, form: ThoughtFormat | None) -> Thinking:
    """`prompt` need only be the prompt's end."""
    if form is None:
        return "never"
    prompt = prompt.rstrip()
    if prompt.endswith(form.opener):
        return "begun"
    return "never" if prompt.endswith(form.answer_opener or form.closer) else "may"


def thought_markers(form: ThoughtFormat | None, thinking: Thinking) -> ThoughtMarkers | None:
    """None if the answer cannot begin with a thought."""
    if form is None or thinking == "never":
        return None
    return ThoughtMarkers(b"" if thinking == "begun" else form.opener.encode(), form.closer.encode())


def closing_text(form: ThoughtFormat, *, has_grammar: bool) -> str:
    """What leads from a thought to the answer. A grammar does that itself, and may offer a call instead."""
    return form.closer if has_grammar else form.closer + form.turn_opener + form.answer_opener
