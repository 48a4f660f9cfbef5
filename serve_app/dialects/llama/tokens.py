"""llama.cpp's routes that only use a model's tokenizer and chat template. They count against no quota."""

from itertools import chain

from pydantic import BaseModel
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from serve_app.config.fields import TokenId
from serve_app.dialects.fields import TextOrTokens, Unchecked, UncheckedItems
from serve_app.dialects.openai.conversation import ConversationFields
from serve_app.generation.chat.conversation import start_conversation
from serve_app.generation.prompts import encode_mixed
from serve_app.http.body import MAX_BODY_BYTES, ModelField, RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class TokenizeRequest(ModelField, RequestBody):
    content: TextOrTokens
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class TokenPiece(TypedDict):
    """`piece` is a list of bytes if the token is not whole UTF-8."""

    id: int
    piece: str | list[int]


class TokenizeResponse(BaseModel):
    tokens: Unchecked[list[int] | list[TokenPiece]]


@routes.post("/tokenize", TokenizeRequest, TokenizeResponse, model=ModelKind.GENERATING)
async def tokenize(context: RequestContext, body: TokenizeRequest) -> None:
    """Turn text into token ids."""
    text = await context.target.model.text()

    def build() -> TokenizeResponse:
        if body.parse_special:
            tokens = list(
                chain.from_iterable(encode_mixed(text.codec, body.content, "content", body.add_special))
            )
        elif isinstance(body.content, str):
            tokens = text.codec.encode("", add_special=body.add_special)
            tokens += text.template.controls.encode_as_text(body.content)
        else:
            raise InvalidRequest("`content` must be text if `parse_special` is false, not a list.", "content")
        if not body.with_pieces:
            return TokenizeResponse(tokens=tokens)
        pieces = {token: _piece(token, text.codec.vocabulary.token_bytes[token]) for token in set(tokens)}
        return TokenizeResponse(tokens=[pieces[token] for token in tokens])

    await context.send_large(build)


def _piece(token: int, spelling: bytes) -> TokenPiece:
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(spelling)}


class DetokenizeRequest(ModelField, RequestBody):
    tokens: UncheckedItems[TokenId]  # checked against the model's vocabulary


class DetokenizeResponse(BaseModel):
    content: str


@routes.post("/detokenize", DetokenizeRequest, DetokenizeResponse, model=ModelKind.GENERATING)
async def detokenize(context: RequestContext, body: DetokenizeRequest) -> None:
    """Turn token ids into text."""
    codec = (await context.target.model.text()).codec

    def build() -> DetokenizeResponse:
        codec.check_ids(body.tokens, "tokens")
        if sum(len(codec.vocabulary.token_bytes[token]) for token in body.tokens) > 2 * MAX_BODY_BYTES:
            raise InvalidRequest(f"`tokens` spell over {2 * MAX_BODY_BYTES // 2**20} MiB of text.", "tokens")
        return DetokenizeResponse(content=codec.decode(body.tokens))

    await context.send_large(build)


class TemplateRequest(ConversationFields, ModelField, RequestBody):
    """Any chat request. Only the fields that make its prompt are read."""

    takes_any_field = True


class TemplateResponse(BaseModel):
    prompt: str


@routes.post("/apply-template", TemplateRequest, TemplateResponse, model=ModelKind.GENERATING)
async def apply_template(context: RequestContext, body: TemplateRequest) -> None:
    """Show the prompt that the chat template makes of a conversation."""
    template = (await context.target.model.text()).template

    def build() -> TemplateResponse:
        conversation = start_conversation(body.to_chat(), template, grammar=None)
        return TemplateResponse(
            prompt=conversation.template.controls.restore(conversation.render(body.messages))
        )

    await context.send_large(build)
