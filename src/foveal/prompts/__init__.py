"""From what a caller sends to token ids and placed images."""
