"""How far a kernel's result may be from the reference's."""

import torch

SUMS = 2e-5


def rounding(ops, times=1):
    """For a result that is rounded to the working precision so many times."""
    return SUMS + times * torch.finfo(getattr(torch, ops.precision)).eps / 2
