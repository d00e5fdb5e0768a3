"""Setting weights so that activations and gradients survive depth."""
