"""The operations in Triton, with hand-written input gradients. The only package that imports triton."""
