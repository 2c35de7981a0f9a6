"""An activation store for language-model generation.

The names in `__all__` are the whole public API, and the modules behind them may change. Each name is imported on first
use, so that a program pays only for the libraries that it needs.

Examples:
    All other examples use the names that are defined here.

    >>> import stepstore as ss
    >>> model = ss.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> topics = ["rain", "trains", "bread", "owls", "maps", "tides", "chess", "wool"]
    >>> prompts = [{"prompt": f"Describe {topic} in {n} words.", "n": n} for topic in topics for n in (5, 10)]
    >>> run = ss.extract(prompts, "store", model=model, decoding=ss.Decoding(max_new_tokens=32))
    >>> run.path.endswith("store/SmolLM2-135M-Instruct/main")
    True
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
