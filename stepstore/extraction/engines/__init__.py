"""Running forward passes over a batch of generations."""
