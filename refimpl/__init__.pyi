from . import initializers, regularizers, zoo
from .aggregators import AdaptiveNorm, Clipping, Mean, Zeroing, robust_aggregator
from .backend import Backend, ClientUpdate, Evaluation, RoundResult, State
from .checking.check import check
from .checking.diff import diff
from .checking.doctor import doctor
from .checking.trace import Trace
from .data import partition
from .data.cohorts import sample_cohort
from .data.digits import load_digits
from .data.examples import Examples
from .data.loading import load_clients
from .engine.inference import predict
from .engine.initial_weights import initial_weights
from .engine.numpy_backend import NumpyBackend
from .errors import InputError
from .files.checkpoints import load_checkpoint, save_checkpoint
from .files.logs import open_log
from .files.models import load_model, load_weights, save_model
from .layers import (
    Activation,
    AveragePooling2D,
    BatchNormalization,
    Conv2D,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GroupNormalization,
    LayerNormalization,
    LeakyReLU,
    MaxPooling2D,
    ReLU,
    Rescaling,
    Reshape,
    Softmax,
)
from .losses import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    MeanSquaredError,
    SparseCategoricalCrossentropy,
)
from .model import Model
from .optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, Yogi
from .recipes import FedAvg, FedProx, FedSGD, MimeLite
from .report.history import History
from .schedules import (
    CosineDecay,
    ExponentialDecay,
    InverseTimeDecay,
    LinearDecay,
    PerBatch,
    PiecewiseConstantDecay,
)
from .tf_random.shuffle import tf_shuffle
from .weights import Weights
