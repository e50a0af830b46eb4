"""Agent memory that a language model addresses by generating tokens.

The public names are listed in `__init__.pyi`. They load on first use, so reading a bank does not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
