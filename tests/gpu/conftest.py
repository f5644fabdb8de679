"""These tests run on a stand-in, or with FOVEAL_TEST_GPU=1 on a real GPU."""

import importlib.util

import pytest
import torch

from support.environment import ON_GPU

if not importlib.util.find_spec("triton"):  # It exists for Linux only.
    collect_ignore_glob = ["test_*.py"]

# The interpreter computes bf16 wrongly, and says nothing.
PRECISIONS = ["float32", "float16", *["bfloat16"] * ON_GPU]


@pytest.fixture(scope="session", autouse=True)
def require_the_gpu_that_was_asked_for():
    if ON_GPU and not torch.cuda.is_available():
        pytest.exit(f"FOVEAL_TEST_GPU is set, but PyTorch {torch.__version__} finds no GPU", 1)


@pytest.fixture
def stand_in():
    """None on a real GPU."""
    if ON_GPU:
        yield None
    else:
        from gpu.stand_in import StandIn

        with StandIn().installed() as installed:
            yield installed


@pytest.fixture
def gpu(stand_in):
    from foveal.backends.cuda.gpu import Gpu

    return Gpu(0)


@pytest.fixture(params=PRECISIONS)
def cuda(request, gpu):
    from foveal.backends.cuda.ops import CudaOps

    return CudaOps(gpu, request.param)
