"""From a model's name to its description, weights and tokenizer. Nothing here unpickles or runs its code."""
