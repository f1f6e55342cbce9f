"""A sentence embedding service. `serve_embeddings.py`, beside this folder, starts it."""
