"""FedAvg in pure NumPy, tested against TensorFlow Federated. The public list is __init__.pyi."""

import lazy_loader

# Names load on first use, so that `tff_backend` can share the descriptions without the engine.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
