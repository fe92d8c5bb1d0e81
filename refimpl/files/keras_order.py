"""The order in which Keras keeps a functional model's layers, and so the weights in its files."""

from collections.abc import Iterator

from refimpl.descriptions.model import Model
from refimpl.descriptions.wiring import Node


def layers_by_depth(model: Model) -> list[str]:
    """The names of the layers' first uses: the one that is furthest from the output comes first.

    Equals are in the order in which a depth-first walk back from the output meets them.
    """
    met, finished = _walk_back(model)
    node_depths: dict[str, int] = {}
    layer_depths: dict[str, int] = {}
    for node in reversed(finished):
        # A use of a shared layer is at least as deep as the uses that were seen before it.
        depth = max(node_depths.get(node.name, 0), layer_depths.get(node.owner, 0))
        layer_depths[node.owner] = depth
        for source in node.sources:
            node_depths[source] = max(node_depths.get(source, 0), depth + 1)
    return sorted(dict.fromkeys(node.owner for node in met), key=lambda name: -layer_depths[name])


def _walk_back(model: Model) -> tuple[list[Node], list[Node]]:
    """The nodes as the walk enters them, and as it leaves them."""
    nodes = {node.name: node for node in model.nodes}
    met: dict[str, Node] = {}
    finished = []
    path: list[tuple[Node | None, Iterator[str]]] = [(None, iter([model.nodes[-1].name]))]
    while path:  # a deep model would be too much for recursion
        node, sources = path[-1]
        if source := next((name for name in sources if name in nodes and name not in met), None):
            met[source] = nodes[source]
            path.append((nodes[source], iter(nodes[source].sources)))
        else:
            path.pop()
            finished += [node] if node else []
    return list(met.values()), finished
