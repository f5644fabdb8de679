"""What must be set before PyTorch or Triton is imported. pytest loads this first."""

import gc
import os

ON_GPU = os.environ.get("FOVEAL_TEST_GPU") == "1"  # For tests/gpu alone.

# Whole tables of logprobs would keep the collector walking all of PyTorch and transformers.
gc.set_threshold(200_000)

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would spend longer compiling than running.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Otherwise importing litellm downloads it.
if not ON_GPU:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
