"""The prompts that benchmarks send."""
