"""The tests. The benchmarks import their random checkpoints from `tests.support`."""
