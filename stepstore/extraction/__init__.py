"""Running a model over prompts and recording its steps. torch is imported only once a model is needed."""

from stepstore.machine.allocator import prefer_huge_pages

# This must come before transformers is imported, which already makes tensors.
prefer_huge_pages()
