"""SmolVLM, through `slotwise serve` and the official client."""

from functools import cache

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from model_runtime.models.checkpoint import resolve
from tests.decoders import log_softmax
from tests.servers import Server
from tests.vision.models import image_part

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the object?"


def drawn(shape, colour):
    image = Image.new("RGB", (640, 320), "white")
    getattr(ImageDraw.Draw(image), shape)((220, 60, 420, 260), fill=colour)
    return image


def ask(server, image, **fields):
    messages = [
        {"role": "user", "content": [image_part(image, **fields), {"type": "text", "text": QUESTION}]}
    ]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return client.chat.completions.create(
        model="any", messages=messages, max_tokens=16, temperature=0, logprobs=True
    )


@cache
def _processor():
    return transformers.AutoProcessor.from_pretrained(resolve(SMOL_VLM))


def transformers_inputs(image):
    processor = _processor()
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    return processor(text=prompt, images=[image], return_tensors="pt")


@pytest.mark.slow
def test_it_describes_pictures_and_equals_transformers():
    circle = drawn("ellipse", "red")
    with Server(SMOL_VLM, "--weights", "fp32", "--ctx-size", 2048) as server:
        answer, square = ask(server, circle), ask(server, drawn("rectangle", "blue"), detail="low")
    texts = [each.choices[0].message.content.lower() for each in (answer, square)]
    assert "red" in texts[0] and "blue" in texts[1]
    assert square.usage.prompt_tokens < 100 < answer.usage.prompt_tokens

    inputs, found = transformers_inputs(circle), [each.logprob for each in answer.choices[0].logprobs.content]
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    model = transformers.AutoModelForImageTextToText.from_pretrained(resolve(SMOL_VLM), dtype=torch.float32)
    steps = model.generate(
        **inputs, max_new_tokens=len(found), do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    np.testing.assert_allclose(found, log_softmax(torch.cat(steps.logits)).max(-1), atol=1e-3)
