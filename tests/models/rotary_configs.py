"""Parts of config.json that switch rotary scalings on."""

ORIGINAL = {"original_max_position_embeddings": 64}
YARN_OPTIONS = {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 4.0, "truncate": False}
LONGROPE = {
    "max_position_embeddings": 256,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
        "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
    },
} | ORIGINAL


def scaled(rope_type, **options):
    return {
        "rope_scaling": {"rope_type": rope_type, "factor": 4.0, **options},
        "max_position_embeddings": 256,
    }


LLAMA3 = scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
