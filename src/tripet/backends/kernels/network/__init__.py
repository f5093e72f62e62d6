"""The network's operations other than products, and the tape that runs their gradients."""
