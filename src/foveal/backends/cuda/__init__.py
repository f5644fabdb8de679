"""The torch back end on an NVIDIA GPU: Triton kernels, cuBLAS, and CUDA graphs."""
