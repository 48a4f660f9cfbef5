"""The rows of the tables in docs/, made from the declarations. `scripts.update_docs` writes them."""
