"""Gives a tiny checkpoint a multi-token head, made by transformers, under the published names."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.dense import load_transformers
from tests.tiny_models import randomize, write_tiny_model

_QWEN = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
_DEEPSEEK = {name: f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj")} | {
    "mtp_block": "model.layers.2",
    "post_norm": "model.layers.2.shared_head.norm",
}


def write_model_with_head(folder, family):
    """Returns transformers' model and its head."""
    is_qwen = "qwen" in family
    hybrid = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [],
    }
    model = load_transformers(write_tiny_model(folder, family, tokenizer=True, **hybrid if is_qwen else {}))
    config = model.config
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = (
        1,
        ["full_attention"],
        ["sparse"],
    )
    head = MtpModel(model, 1).eval()
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in randomize(head.layers[0], seed=1).state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"{(_QWEN if is_qwen else _DEEPSEEK)[module]}.{rest}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model, head


@torch.no_grad()
def head_logits(model, head, tokens, first, guess=None):
    """After the head has read the tokens from `first` on, and then perhaps its own `guess`."""
    states = model.model(torch.tensor([tokens])).last_hidden_state[:, first - 1 : -1]

    def run(ids):
        return head.forward_layer(
            0, states, torch.arange(len(ids))[None], None, input_ids=torch.tensor([ids])
        )

    own = run(tokens[first:])
    if guess is not None:
        states = torch.cat([states, own[:, -1:]], 1)
        own = run([*tokens[first:], guess])
    return model.lm_head(own[0, -1]).numpy()


def record_guesses(drafter):
    """A list that gets (the sequence's tokens, the guesses that were read after them, logits)."""
    found, launch = [], drafter.decoder.launch

    def spy(chunks, draws):
        ((sequence, context),) = drafter._contexts.items()
        step = launch(chunks, draws)
        found.append((list(sequence.tokens), [token for token, _ in context.guesses], step.logits(0)))
        return step

    drafter.decoder.launch = spy
    return found
