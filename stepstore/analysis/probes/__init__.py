"""What activations predict: probes, unit rankings and directions."""
