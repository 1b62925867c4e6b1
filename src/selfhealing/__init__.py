"""Make a trained PyTorch model correct itself, and measure whether that helped.

`__init__.pyi` lists the names. They load on first use, so the command line starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
