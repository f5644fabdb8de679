"""Foveal's benchmarks. From the repository's root, `python -m benchmarks --help` lists them."""
