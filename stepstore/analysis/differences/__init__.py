"""How two runs on the same token ids differ: in what they predict, and in their activations."""
