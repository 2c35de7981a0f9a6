"""Loading a transformers model, finding its sites and measuring its weights."""
