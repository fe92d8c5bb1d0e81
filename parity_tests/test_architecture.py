"""The backends share descriptions and never arithmetic, and imports run one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import its own level and those below. Descriptions are level 0.
LEVELS = {
    "tf_random": 1,
    "engine": 1,
    "data": 1,
    "files": 1,
    "checking": 2,
    "pretrained": 2,
    "problem": 2,
    "recipe_options": 4,
    "teaching": 3,
    "report": 3,
    "testing": 3,
    "training": 4,
    "cli": 5,
    "__main__": 5,
}


def imports(path):
    """All that can run, inside functions too."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_imports_run_one_way_and_only_commands_know_of_tensorflow():
    wrong = []
    for path in (ROOT / "refimpl").rglob("*.py"):
        part = path.relative_to(ROOT / "refimpl").parts[0].removesuffix(".py")
        for name in imports(path):
            package, _, rest = name.partition(".")
            upward = package == "refimpl" and LEVELS.get(rest.partition(".")[0], 0) > LEVELS.get(
                part, 0
            )
            foreign = package.startswith(("tensorflow", "keras")) or (
                package == "tff_backend" and part != "cli"
            )
            wrong += [f"{path.name}: {name}"] * (upward or foreign)
    assert wrong == []


def test_imports_form_no_cycle():
    paths = [
        path for package in ("refimpl", "tff_backend") for path in (ROOT / package).rglob("*.py")
    ]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        - {module}
        for module, path in modules.items()
    }
    assert "refimpl.engine.objective" in graph["refimpl.engine.fedavg"]
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that names the cycle


def test_the_library_and_train_load_no_tensorflow():
    ran = python(
        "import sys, refimpl; from refimpl.cli.main import main\n"
        "[getattr(refimpl, name) for name in refimpl.__all__]\n"
        "main(['train', '--rounds', '1'], standalone_mode=False)\n"
        "print({'tensorflow', 'tff_backend', 'plotly', 'pandas', 'h5py'} & set(sys.modules))"
    )
    assert ran.stdout.endswith("set()\n"), ran.stdout + ran.stderr


@pytest.mark.tff
def test_the_tff_backend_runs_without_the_engine(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # importing JAX here has set it
    ran = python(
        "import sys, refimpl as ri, tff_backend as tb\n"
        "model = ri.Model([ri.Dense(2)], (1,))\n"
        "backend = tb.TffBackend(ri.FedAvg(model, ri.SGD(ri.CosineDecay(1, 2))))\n"
        "backend.next(backend.initialize(), [[([[1.0]], [0])]])\n"
        "print([n for n in sys.modules if n.startswith(('refimpl.engine', 'refimpl.tf_random'))])"
    )
    assert (ran.stdout, ran.stderr) == ("[]\n", "")
    sources = (ROOT / "tff_backend").rglob("*.py")
    assert [n for path in sources for n in imports(path) if n.startswith("refimpl.engine")] == []


def test_without_tff_one_message_says_why_and_what_to_type():
    ran = python(
        "import sys; sys.modules['tensorflow_federated'] = None\n"
        "from refimpl.cli.main import main; main(['parity'])"
    )
    assert ran.returncode == 2
    assert "cannot run here" in ran.stderr
    assert "pip install" in ran.stderr
    assert "Traceback" not in ran.stderr
