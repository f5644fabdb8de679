"""Triton kernels, each beside the function that launches it.

A launch depends on shapes alone, never on values, so a CUDA graph can hold it. A tensor's rows may
lie apart, but the values within a row are adjacent. Inputs are read as they come and summed in
float32.
"""
