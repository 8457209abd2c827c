"""Fused kernels for layers whose PyTorch implementation is memory-bound.

`gpu_attention` uses Triton, and the other kernels use Numba on a CPU. Tensors are channels-last,
in float32 or bf16, and all arithmetic is in float32.
"""
