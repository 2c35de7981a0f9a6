"""Running a model over prompts and recording its steps. torch is imported only once a model is needed."""
