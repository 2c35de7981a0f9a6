"""Creating runs and weights, and writing their blocks so that a kill damages nothing."""
