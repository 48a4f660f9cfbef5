"""What a draft model gains on chat prompts, through the whole engine on the CPU kernels.

python -m benchmarks.draft_model [--model ID] [--draft-model ID]

An engine with it and one without any speculation take short turns, as in `benchmarks.speculation`.
"""

import argparse

from benchmarks.speculation import seconds_of_each
from benchmarks.workloads import SAMPLING, WINDOW
from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.engine.rig import Rig
from tests.resources import SMOL

QUESTIONS = (
    "Why is the sky blue? Explain it to a child.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a weekend in Lisbon for two people on a small budget.",
    "Write a polite email that asks a landlord to repair the heating.",
    "What are the arguments for and against nuclear power?",
    "Tell a short story about a lighthouse keeper.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=96)
    arguments = parser.parse_args()
    shared = {"model": arguments.model, "kernels": "cpu", "ctx_size": WINDOW, "slots": 1}
    options = (
        RuntimeOptions(**shared, draft_model=arguments.draft_model),
        RuntimeOptions(**shared, speculation=False),
    )
    rigs = [Rig(build_core(each), checked=False) for each in options]
    tokenizer = load_tokenizer(resolve(arguments.model)).pretrained
    for temperature in 0.0, 0.8:
        times = []
        for seed, question in enumerate(QUESTIONS):
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            body = {
                "prompt": prompt,
                "seed": seed,
                "max_tokens": arguments.tokens,
                "temperature": temperature,
            }
            times.append(seconds_of_each(rigs, [SAMPLING | {"ignore_eos": False} | body]))
        ratios = [plain / drafting for drafting, plain in times]
        drafting, plain = map(sum, zip(*times, strict=True))
        print(
            f"temperature {temperature}: {plain / drafting:.2f} times as fast, prompts included "
            f"({min(ratios):.2f} to {max(ratios):.2f} by prompt), with identical text",
            flush=True,
        )
    for rig in rigs:
        rig.core.close()


if __name__ == "__main__":
    main()
