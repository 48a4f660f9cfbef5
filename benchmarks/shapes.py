"""Write a checkpoint with random weights in the shape of a real model, for `benchmarks.serving`.

python -m benchmarks.shapes hybrid ./hybrid
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TokenizersBackend

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B: three Gated DeltaNet layers for each with attention.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # Granite 3.1 1B-A400M's sizes. Its layers are Mixtral's, but for some constant factors.
    "mixture": {
        "model_type": "mixtral",
        "vocab_size": 49155,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
}


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A real tokenizer, filled up with words. Servers stream no event for a token without text."""
    real = AutoTokenizer.from_pretrained(_TOKENIZER)
    described = json.loads(real.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"Ġword{number}": number for number in range(len(vocabulary), vocab_size)}
    TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        bos_token=real.bos_token,
        eos_token=real.eos_token,
        chat_template=real.chat_template,
    ).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON | SHAPES[arguments.shape])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(arguments.folder)
    write_tokenizer(arguments.folder, config.vocab_size)
    print(f"{arguments.folder}: {model.num_parameters():,} weights")


if __name__ == "__main__":
    main()
