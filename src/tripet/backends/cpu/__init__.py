"""The backend for FP32 on a CPU, with hand-written gradients."""
