"""The backend in Triton, with hand-written gradients. It is the only package that imports triton."""
