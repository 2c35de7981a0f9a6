"""An activation store for language-model generation.

The names in `__all__` are the whole public API, and the modules behind them may change. They are listed in
`__init__.pyi`. Each is imported on first use, so that a command pays only for the libraries that it needs.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
