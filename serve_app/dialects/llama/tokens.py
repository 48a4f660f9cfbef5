"""llama.cpp's routes that only use a model's tokenizer and chat template. They count against no quota."""

from itertools import chain

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from serve_app.config.fields import TokenId
from serve_app.dialects.fields import TextOrTokens, Unchecked, UncheckedItems
from serve_app.dialects.openai.conversation import ConversationFields
from serve_app.dialects.openai.messages import Messages
from serve_app.dialects.openai.models import known_windows
from serve_app.dialects.pictures import with_pictures
from serve_app.generation.catalog import ModelText
from serve_app.generation.chat.conversation import Chat, start_conversation
from serve_app.generation.prompts import encode_mixed
from serve_app.generation.workers import checked
from serve_app.http.body import MAX_BODY_BYTES, ModelField, RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class TokenizeRequest(ConversationFields, ModelField, RequestBody):
    """It has llama.cpp's `content`, or vLLM's `prompt` or `messages`."""

    takes_pictures = True

    content: TextOrTokens | None = None
    add_special: bool = Field(False, description="For `content`.")
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="For `prompt`.")
    messages: Messages = Field(default_factory=list)
    return_token_strs: bool = False


class TokenPiece(TypedDict):
    """`piece` is a list of bytes if the token is not whole UTF-8."""

    id: int
    piece: str | list[int]


class TokenizeResponse(BaseModel):
    tokens: Unchecked[list[int] | list[TokenPiece]]
    count: int
    max_model_len: int | None
    token_strs: Unchecked[list[str] | None] = None


@routes.post("/tokenize", TokenizeRequest, TokenizeResponse, model=ModelKind.GENERATING)
async def tokenize(context: RequestContext, body: TokenizeRequest) -> None:
    """Turn text, or a conversation, into token ids."""
    text = await context.target.model.text()
    window = (await known_windows(context))[context.target.model.config.name]
    chat = await with_pictures(context, body.to_chat())

    def build() -> TokenizeResponse:
        tokens = _tokens(body, chat, text)
        response = TokenizeResponse(tokens=tokens, count=len(tokens), max_model_len=window)
        if body.with_pieces:
            pieces = {token: _piece(token, text.codec.vocabulary.token_bytes[token]) for token in set(tokens)}
            response.tokens = [pieces[token] for token in tokens]
        if body.return_token_strs:
            response.token_strs = [text.codec.backend.id_to_token(token) or "" for token in checked(tokens)]
        return response

    await context.send_large(build)


def _tokens(body: TokenizeRequest, chat: Chat, text: ModelText) -> list[int]:
    content, field, add_special = body.content, "content", body.add_special
    if content is None:
        content, field, add_special = body.prompt, "prompt", body.add_special_tokens
    if content is None and body.messages:
        conversation = start_conversation(chat, text.template, grammar=None)
        return list(chain.from_iterable(conversation.template.encode(conversation.render(chat.messages))))
    if content is None:
        raise InvalidRequest("`content`, `prompt` or `messages` is required.", "content")
    if body.parse_special:
        return list(chain.from_iterable(encode_mixed(text.codec, content, field, add_special)))
    if not isinstance(content, str):
        raise InvalidRequest("`content` must be text if `parse_special` is false, not a list.", "content")
    return text.codec.encode("", add_special=add_special) + text.template.controls.encode_as_text(content)


def _piece(token: int, spelling: bytes) -> TokenPiece:
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(spelling)}


class DetokenizeRequest(ModelField, RequestBody):
    tokens: UncheckedItems[TokenId]  # checked against the model's vocabulary


class DetokenizeResponse(BaseModel):
    content: str
    prompt: str = Field(description="The same, under vLLM's name.")


@routes.post("/detokenize", DetokenizeRequest, DetokenizeResponse, model=ModelKind.GENERATING)
async def detokenize(context: RequestContext, body: DetokenizeRequest) -> None:
    """Turn token ids into text."""
    codec = (await context.target.model.text()).codec

    def build() -> DetokenizeResponse:
        codec.check_ids(body.tokens, "tokens")
        if sum(len(codec.vocabulary.token_bytes[token]) for token in body.tokens) > 2 * MAX_BODY_BYTES:
            raise InvalidRequest(f"`tokens` spell over {2 * MAX_BODY_BYTES // 2**20} MiB of text.", "tokens")
        text = codec.decode(body.tokens)
        return DetokenizeResponse(content=text, prompt=text)

    await context.send_large(build)


class TemplateRequest(ConversationFields, ModelField, RequestBody):
    """Any chat request. Only the fields that make its prompt are read."""

    takes_any_field = takes_pictures = True


class TemplateResponse(BaseModel):
    prompt: str


@routes.post("/apply-template", TemplateRequest, TemplateResponse, model=ModelKind.GENERATING)
async def apply_template(context: RequestContext, body: TemplateRequest) -> None:
    """Show the prompt that the chat template makes of a conversation."""
    template, chat = (
        (await context.target.model.text()).template,
        await with_pictures(context, body.to_chat()),
    )

    def build() -> TemplateResponse:
        conversation = start_conversation(chat, template, grammar=None)
        return TemplateResponse(
            prompt=conversation.template.controls.restore(conversation.render(chat.messages))
        )

    await context.send_large(build)
