"""From positions to edges before the network, and from its gradients to forces after it, in float64."""
