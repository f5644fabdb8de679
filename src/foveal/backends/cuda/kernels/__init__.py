"""Triton kernels, each beside the function that launches it.

A launch depends on shapes alone, never on values, so a CUDA graph can capture it. A tensor's rows
may be strided, but each row is contiguous. Inputs of any float type are summed in float32.
"""

# Every launch asks for fused multiply-adds, since Triton is changing its default.
FUSED = {"enable_fp_fusion": True}
