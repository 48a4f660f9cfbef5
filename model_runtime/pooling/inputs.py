"""What an embedding model or a reranker is asked, besides the inputs. It imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_runtime.errors import InvalidRequest

Inputs = Sequence[str | Sequence[int]]  # a reranker takes only text

IDS_ADVICE = "If LangChain sent these ids, they are OpenAI's: set check_embedding_ctx_length=False."


@dataclass(frozen=True, slots=True)
class PoolingOptions:
    dimensions: int | None = None
    query: str = ""  # that a reranker reads before each input
    truncate: bool = False  # an input over the model's length is cut, and not refused
    max_tokens: int | None = None  # each input is cut to this many
    needs_frame: bool = False  # token ids must have the special tokens that the tokenizer puts around a text


class RefusedInput(Exception):
    """`complaint` continues a sentence that begins with the input's name."""

    def __init__(self, index: int, complaint: str, code: str | None = None) -> None:
        super().__init__(f"input {index} {complaint}")
        self.index, self.complaint, self.code = index, complaint, code

    def in_request(self, param: str, first_index: int) -> InvalidRequest:
        """`first_index` is the place in the request of the inputs that the model was given."""
        return InvalidRequest(f"`{param}[{first_index + self.index}]` {self.complaint}", param, self.code)
