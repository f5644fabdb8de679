"""The Ops protocol in plain PyTorch: the readable reference for every native op."""

from foveal.backends.torch.ops import TorchOps

__all__ = ["TorchOps"]
