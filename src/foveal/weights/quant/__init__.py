"""Quantized formats. Each is a reader that yields `QuantizedMatrix`es."""
