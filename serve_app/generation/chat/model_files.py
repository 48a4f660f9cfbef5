"""What a model's files say of its chats, without its weights."""

from pathlib import Path

from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.text.vocabulary import Vocabulary
from serve_app.generation.chat.capabilities import ToolSupport
from serve_app.generation.chat.template import ChatTemplate
from serve_app.generation.tokenizing import Codec


def tool_format(path: Path, chat_template: str | None = None) -> str:
    """Name, for people, the format in which the server has this model call tools. Raises StartError.

    `path` is from `checkpoint.resolve`, and `chat_template` is the text that replaces the model's own.
    """
    codec = Codec(Vocabulary(load_tokenizer(path, chat_template)))
    template = ChatTemplate(codec, chat_template).for_tools(bare_calls=True)
    if not template.source:
        return "none, since the model has no chat template"
    support = template.capabilities.tools
    return support.format.name + ", which the system prompt explains" * (support == ToolSupport())
