"""The backend in plain torch, whose gradients come from autograd. It is the reference for the other two."""
