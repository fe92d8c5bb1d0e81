# The public names. "X as X" is how a stub says that it exports X.
from . import testing as testing, zoo as zoo
from .backend import (
    Backend as Backend,
    ClientUpdate as ClientUpdate,
    Evaluation as Evaluation,
    RoundResult as RoundResult,
    State as State,
)
from .checking.check.check import check as check
from .checking.check.trace import Trace as Trace
from .checking.diff.diff import diff as diff
from .checking.doctor.doctor import doctor as doctor
from .checking.outputs.compare import compare_outputs as compare_outputs
from .data import partition as partition
from .data.cohorts import sample_cohort as sample_cohort
from .data.digits import load_digits as load_digits
from .data.examples import Examples as Examples
from .data.loading import load_clients as load_clients
from .descriptions import initializers as initializers, regularizers as regularizers
from .descriptions.aggregators import (
    AdaptiveNorm as AdaptiveNorm,
    Clipping as Clipping,
    GaussianDP as GaussianDP,
    Mean as Mean,
    Median as Median,
    Quantized as Quantized,
    SecureMean as SecureMean,
    TrimmedMean as TrimmedMean,
    Zeroing as Zeroing,
    compression_aggregator as compression_aggregator,
    dp_aggregator as dp_aggregator,
    robust_aggregator as robust_aggregator,
    secure_aggregator as secure_aggregator,
)
from .descriptions.conventions import Conventions as Conventions
from .descriptions.external import BatchResult as BatchResult, ExternalModel as ExternalModel
from .descriptions.graph_layers import (
    Add as Add,
    Concatenate as Concatenate,
    Input as Input,
    Multiply as Multiply,
)
from .descriptions.layers import (
    Activation as Activation,
    AveragePooling2D as AveragePooling2D,
    BatchNormalization as BatchNormalization,
    Conv2D as Conv2D,
    Dense as Dense,
    DepthwiseConv2D as DepthwiseConv2D,
    Dropout as Dropout,
    Embedding as Embedding,
    Flatten as Flatten,
    GlobalAveragePooling2D as GlobalAveragePooling2D,
    GlobalMaxPooling2D as GlobalMaxPooling2D,
    GroupNormalization as GroupNormalization,
    LayerNormalization as LayerNormalization,
    LeakyReLU as LeakyReLU,
    MaxPooling2D as MaxPooling2D,
    Normalization as Normalization,
    ReLU as ReLU,
    Rescaling as Rescaling,
    Reshape as Reshape,
    Softmax as Softmax,
    ZeroPadding2D as ZeroPadding2D,
)
from .descriptions.losses import (
    BinaryCrossentropy as BinaryCrossentropy,
    CategoricalCrossentropy as CategoricalCrossentropy,
    MeanAbsoluteError as MeanAbsoluteError,
    MeanSquaredError as MeanSquaredError,
    SparseCategoricalCrossentropy as SparseCategoricalCrossentropy,
)
from .descriptions.model import Model as Model
from .descriptions.optimizers import (
    SGD as SGD,
    Adagrad as Adagrad,
    Adam as Adam,
    AdamW as AdamW,
    RMSprop as RMSprop,
    Yogi as Yogi,
)
from .descriptions.recipes import (
    FedAvg as FedAvg,
    FedProx as FedProx,
    FedSGD as FedSGD,
    MimeLite as MimeLite,
    Server as Server,
)
from .descriptions.schedules import (
    CosineDecay as CosineDecay,
    ExponentialDecay as ExponentialDecay,
    InverseTimeDecay as InverseTimeDecay,
    LinearDecay as LinearDecay,
    PerBatch as PerBatch,
    PiecewiseConstantDecay as PiecewiseConstantDecay,
)
from .descriptions.sequence_layers import (
    GRU as GRU,
    LSTM as LSTM,
    AveragePooling1D as AveragePooling1D,
    Bidirectional as Bidirectional,
    Conv1D as Conv1D,
    GlobalAveragePooling1D as GlobalAveragePooling1D,
    GlobalMaxPooling1D as GlobalMaxPooling1D,
    MaxPooling1D as MaxPooling1D,
)
from .engine.backend import NumpyBackend as NumpyBackend
from .engine.inference import predict as predict
from .engine.initial_weights import initial_weights as initial_weights
from .errors import InputError as InputError
from .files.checkpoints import (
    load_checkpoint as load_checkpoint,
    save_checkpoint as save_checkpoint,
)
from .files.convert import convert as convert
from .files.logs import open_log as open_log
from .files.models import (
    load_model as load_model,
    load_weights as load_weights,
    save_model as save_model,
)
from .report.history import History as History
from .tf_random.shuffle import tf_shuffle as tf_shuffle
from .weights import Weights as Weights
