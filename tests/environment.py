"""Variables that must be set before PyTorch or Triton is imported. pytest loads this first."""

import os

ON_GPU = os.environ.get("FOVEAL_TEST_GPU") == "1"  # For tests/gpu alone.

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would spend longer compiling than running.
if not ON_GPU:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
