"""Three implementations of `tripet.ops.protocol`: plain torch, FP32 on a CPU, and Triton kernels."""
