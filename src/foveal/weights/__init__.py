"""Reads a checkpoint's tensors, and hands them to layers."""
