"""Files of weights that are not read here, each refused with a line of Python that converts it."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from refimpl.errors import InputError
from refimpl.files.reading import FilePath, looks_like, reporting_damage

FORMATS = "a .keras, .h5, .json, .npz or .safetensors file, an index of shards, or a checkpoint"

# Every line writes .npz, which keeps the arrays' order: layers of one shape may have no other clue.
_PICKLE = (
    "Loading it could run code. If you trust it, convert it in Python:\n"
    "import numpy, pickle; from refimpl.files.weights import label_weights; "
    "w = label_weights('pickle', pickle.load(open({source!r}, 'rb'))); "
    "numpy.savez({target!r}, **dict(w.items()))"
)
_PYTORCH = (
    "Loading it could run code. Convert it in Python; a whole module or TorchScript, if you trust "
    "it, needs weights_only=False:\n"
    "import numpy, torch; "
    "w = [torch.load(path, 'cpu', weights_only=True) for path in {source!r}]; "
    "w = [s.state_dict() if hasattr(s, 'state_dict') else "
    "s.get('state_dict') or s.get('model_state_dict') or s.get('model') or s for s in w]; "
    "numpy.savez({target!r}, **{{k: (v.float() if v.dtype == torch.bfloat16 else v)"
    ".numpy(force=True) for s in w for k, v in s.items()}})"
)
_ONNX = (
    "An exporter may have renamed or transposed arrays, and folded BatchNorm into them, so prefer "
    "the original weights. To take them as they are, in Python:\n"
    "import numpy, onnx; "
    "w = {{t.name: onnx.numpy_helper.to_array(t) for t in onnx.load({source!r}).graph.initializer}}"
    "; numpy.savez({target!r}, **{{k: v for k, v in w.items() if v.dtype.kind == 'f'}})"
)
_TENSORFLOW = (
    "Only tff_backend.load_weights reads it, with TensorFlow. To convert it, in Python:\n"
    "import numpy, tff_backend; "
    "numpy.savez({target!r}, **dict(tff_backend.load_weights({source!r}).items()))"
)
_OLD_PYTORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# What a checkpoint's prefix is followed by, in the names of its files.
CHECKPOINT_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")


def refuse_foreign(path: FilePath) -> None:
    """Raises if the path is one of the kinds above."""
    if _is_tensorflow(Path(path)):
        raise _refusal(path, "a TensorFlow checkpoint or SavedModel", _TENSORFLOW, str(path))
    if Path(path).is_file():
        refuse_pytorch(path, [Path(path)])
        if line := {"a pickle": _PICKLE, "an ONNX model": _ONNX}.get(found := looks_like(path)):
            raise _refusal(path, found, line, str(path))


def refuse_pytorch(path: FilePath, parts: Sequence[Path]) -> None:
    """`parts` is the file itself, or the shards that it lists."""
    if _is_pytorch(parts[0]):
        raise _refusal(path, "a PyTorch pickle", _PYTORCH, list(map(str, parts)))


def _refusal(path: FilePath, found: str, hint: str, source: object) -> InputError:
    target = f"{Path(path).absolute()}.npz"
    return InputError(str(path), FORMATS, found, hint.format(source=source, target=target))


def _is_pytorch(path: Path) -> bool:
    if looks_like(path) == "a zip archive":
        with reporting_damage(path, "a whole zip archive"), zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    with path.open("rb") as file:
        return _OLD_PYTORCH_MAGIC in file.read(32)


def _is_tensorflow(path: Path) -> bool:
    """A checkpoint is several files, so it goes by their names."""
    if path.is_dir():
        patterns = "*.index", "saved_model.pb", "*/saved_model.pb"
        return any(any(path.glob(pattern)) for pattern in patterns)
    if path.name in ("checkpoint", "saved_model.pb") and path.is_file():
        return looks_like(path).startswith("a file that") and _is_tensorflow(path.parent)
    prefix = CHECKPOINT_SUFFIX.sub("", str(path))
    return not Path(prefix).is_file() and Path(f"{prefix}.index").is_file()
