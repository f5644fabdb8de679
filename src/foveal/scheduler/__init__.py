"""Chooses each step's tokens, and accounts for the caches. It holds no tensors."""
