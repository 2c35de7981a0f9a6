"""From prompts and a model to a stored run. torch and transformers are imported only when a model is needed."""
