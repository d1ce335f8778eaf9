"""A replay buffer and dataset store for reinforcement learning that lives on disk.

Names are imported on first use, so that the command line and worker processes start quickly.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
