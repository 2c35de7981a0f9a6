"""The forward hooks that record activations and apply edits."""
