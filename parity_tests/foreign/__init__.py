"""Federated runs in float32 by JAX, Keras and stock TFF, correct or with one planted bug.

They are the evidence on which `check` is judged, so none of their arithmetic is refimpl's: it
gives only the descriptions and the `Trace`. `python -m parity_tests.foreign --help` writes them.
"""

import lazy_loader

# Lazily, so that tests can be collected where JAX and TensorFlow are not installed.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "bugs": ["ANY_FRAMEWORK", "BUGS", "JAX_ONLY"],
        "plans": ["ARCHITECTURES", "DROPOUTS", "FRAMEWORKS", "Plan"],
        "runs": ["make_plan", "make_run", "run", "start_weights"],
    },
)
