"""The tiers of the prompt cache below the pool: host memory, and a folder."""
