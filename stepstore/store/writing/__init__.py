"""Creating runs and weights, and writing their bands so that a kill damages nothing."""
