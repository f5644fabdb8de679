"""Checkpoints: finding them, reading them, and handing their tensors to layers."""
