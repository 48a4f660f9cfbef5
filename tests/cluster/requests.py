import time

from model_runtime.context import ContextPolicy
from model_runtime.request import GenerationRequest
from model_runtime.settings import Settings


def make_request(**changes):
    fields = {"request_id": "r", "prompt": (1, 2, 3), "settings": Settings(), "seed": 0, "max_tokens": 9}
    return GenerationRequest(
        **fields | {"context": ContextPolicy(64, 4, 8), "deadline": time.time() + 600} | changes
    )
