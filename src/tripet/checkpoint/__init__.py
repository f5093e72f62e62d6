"""From a metatrain file, or a published name, to hyperparameters and plain tensors, and back to a file."""
