"""The dense, cache-free reference for shift and Self-Extend.

It is transformers' own model with another attention function. That one plays the window as a plain list
from which tokens are deleted, and scores each pair by its distance in the list. It shares nothing with
`batch.lay_out`, `ContextPolicy`'s arithmetic, our rotary tables or our layers. Recurrent layers run
unchanged over all tokens, since a shift leaves their state alone.
"""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

_QUERIES_AT_ONCE = 32  # each gets its own copy of its window's keys, in float64


def load_transformers(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def transformers_logits(model, tokens, last=0):
    """What unchanged transformers gives, [tokens, vocab], or only the `last` rows of that.

    `model` is a path, or a loaded model on any device.
    """
    model = _loaded(model)
    return _logits(model, torch.tensor([tokens], device=model.device), last)


@torch.no_grad()
def dense_logits(model, tokens, policy, last=0):
    """Like `transformers_logits`, under `policy`. The model must compute in float32."""
    model = _loaded(model)
    seen, places = (table.to(model.device) for table in _windows(len(tokens), policy))
    key_places = torch.arange(seen.shape[1], device=model.device)

    def attend(module, query, key, value, attention_mask, scaling, sliding_window=None, **options):
        frequencies = _frequencies(model, module)
        query, key = (_rotated_part_first(x, module, len(frequencies)) for x in (query, key))
        if growth := model.config.rope_parameters.get("llama_4_scaling_beta"):
            period = model.config.rope_parameters["original_max_position_embeddings"]
            query = query * (1 + growth * torch.log1p(places // period))
        distances = places - key_places  # [query, place in its window]
        visible = (distances >= 0) & (distances < (sliding_window or len(tokens)))
        if policy.group > 1 and not sliding_window:
            group, near = policy.group, policy.neighbours
            grouped = places // group + near - near // group - key_places // group
            distances = torch.where(distances < near, distances, grouped)
        key, value = (x[0].repeat_interleave(query.shape[1] // x.shape[1], 0) for x in (key, value))
        results = []
        for rows in torch.arange(len(tokens), device=model.device).split(_QUERIES_AT_ONCE):
            scores = _scores(query[0][:, rows], key[:, seen[rows]], distances[rows], frequencies)
            weights = _weights(scores * scaling, visible[rows], options.get("softcap"), options.get("s_aux"))
            results.append(torch.einsum("hqk,hqkd->qhd", weights.float(), value[:, seen[rows]]))
        return torch.cat(results)[None], None

    AttentionInterface.register("dense_reference", attend)
    usual, model.config._attn_implementation = model.config._attn_implementation, "dense_reference"
    ids = torch.tensor([tokens], device=model.device)
    try:
        # At position 0 the model applies its rotary amplitude and no rotation, which is left to `attend`.
        return _logits(model, ids, last, position_ids=torch.zeros_like(ids))
    finally:
        model.config._attn_implementation = usual


def _frequencies(model, attention):
    rotary, types = model.base_model.rotary_emb, getattr(model.config, "layer_types", None)
    own = getattr(rotary, f"{types[attention.layer_idx]}_inv_freq", None) if types else None
    return (rotary.inv_freq if own is None else own) * getattr(attention, "use_rope", 1)


def _rotated_part_first(x, attention, pairs):
    """Heads [..., d] as `_scores` takes them: the first halves of the pairs, the second halves, the rest."""
    if hasattr(attention, "qk_rope_head_dim"):
        x = x.roll(2 * pairs, -1)
    if attention.config.model_type in ("glm", "glm4", "deepseek_v2"):  # these keep a pair side by side
        x = torch.cat([x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]], -1)
    return x


def _weights(scores, visible, softcap, sinks):
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    return torch.exp(scores - (total if sinks is None else total.logaddexp(sinks[:, None, None].double())))


def _loaded(model):
    return model if isinstance(model, torch.nn.Module) else load_transformers(model)


def _logits(model, ids, last, **inputs):
    return model(ids, use_cache=False, logits_to_keep=last, **inputs).logits[0].float().cpu().numpy()


def _windows(count, policy):
    """For each query, the tokens of its window (padded) and its own place there."""
    window, seen, places = [], torch.zeros(count, min(count, policy.n_ctx), dtype=torch.int64), []
    for token in range(count):
        if len(window) == policy.n_ctx:
            del window[policy.n_keep : policy.n_keep + policy.n_discard]
        window.append(token)
        seen[token, : len(window)] = torch.tensor(window)
        places.append([len(window) - 1])
    return seen, torch.tensor(places)


def _scores(queries, keys, distances, frequencies):
    """queries [h, q, d] and keys [h, q, k, d], each pair `distances` [q, k] apart -> [h, q, k]"""
    pairs = len(frequencies)
    queries, keys = queries.double()[:, :, None], keys.double()
    query, key = (torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) for x in (queries, keys))
    turned = query * key.conj() * torch.exp(1j * distances[..., None] * frequencies.double())
    return turned.real.sum(-1) + (queries * keys)[..., 2 * pairs :].sum(-1)
