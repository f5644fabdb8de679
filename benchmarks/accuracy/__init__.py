"""Scores Foveal and transformers with lmms-eval, on generated documents."""
