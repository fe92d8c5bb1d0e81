"""refimpl's interface on real TensorFlow Federated. It shares no arithmetic with the engine."""

from tff_backend.loading import load_tff

load_tff()

from tff_backend.backend import TffBackend  # noqa: E402
from tff_backend.checking.check import check  # noqa: E402
from tff_backend.checkpoints import load_weights  # noqa: E402
from tff_backend.datasets import to_batches, to_clients, to_examples  # noqa: E402
from tff_backend.from_keras import from_keras, from_keras_optimizer  # noqa: E402
from tff_backend.inspection.doctor import doctor  # noqa: E402
from tff_backend.inspection.probing import probe  # noqa: E402
from tff_backend.recording import record  # noqa: E402
from tff_backend.runtime import safe_runtime  # noqa: E402
from tff_backend.testing import assert_conforms  # noqa: E402
from tff_backend.to_keras import set_keras_weights, to_keras  # noqa: E402

__all__ = [
    "TffBackend",
    "assert_conforms",
    "check",
    "doctor",
    "from_keras",
    "from_keras_optimizer",
    "load_weights",
    "probe",
    "record",
    "safe_runtime",
    "set_keras_weights",
    "to_batches",
    "to_clients",
    "to_examples",
    "to_keras",
]
