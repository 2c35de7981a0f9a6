"""The one loop that reads activations, and the maps and reducers that it feeds."""
