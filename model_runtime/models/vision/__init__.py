"""Pictures: how each family writes one into a prompt, and the tower that makes its embeddings."""
