"""From a table of prompts to the token ids that the model sees."""
