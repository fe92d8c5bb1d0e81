"""Where the masks of a Keras model are not those of its description, which are Keras 2's."""

from collections.abc import Iterator, Sequence

from refimpl.descriptions.graph_layers import Merge, Multiply
from refimpl.descriptions.layers import Embedding, Normalization, Rescaling, Reshape
from refimpl.descriptions.model import Model
from refimpl.descriptions.sequence_layers import Bidirectional, Recurrent
from refimpl.descriptions.wiring import Node, masks_after
from refimpl.errors import InputError
from refimpl.files.keras_entries import Version


def masking_tokens(model: Model) -> dict[str, frozenset[str]]:
    """For each layer, the inputs whose token 0 masks its output."""
    tokens = {
        node.name: node.sources[0] for node in model.nodes if isinstance(node.layer, Embedding)
    }
    return {
        node.name: frozenset(tokens[name] for name in masks_after(node, [node.inputs]))
        for node in model.nodes
    }


def keras_3_differences(model: Model, version: Version | None = None) -> Iterator[InputError]:
    """The layers at which Keras 3 would treat a mask otherwise, and so predict otherwise."""
    if version and version < (3, 0):
        return
    tokens = masking_tokens(model)
    heeded = _leading_to_a_user_of_masks(model.nodes)
    for node in (node for node in model.nodes if node.masks):
        is_heeded = node.name in heeded
        if isinstance(node.layer, Multiply):
            difference = "changes the product at masked steps"
        elif not is_heeded:
            continue
        elif isinstance(node.layer, Merge) and len({tokens.get(it) for it in node.sources}) > 1:
            difference = "joins unlike masks by another rule"
        elif isinstance(node.layer, Rescaling | Normalization | Reshape) and _keeps_steps(node):
            difference = "passes the mask on"
        elif isinstance(node.layer, Recurrent | Bidirectional) and _keeps_steps(node):
            if version and version < (3, 16):
                continue
            difference = "drops the mask after a recurrent layer, from 3.16 on"
        else:
            continue
        hint = f"Unlike Keras 2 and refimpl, Keras 3 {difference}."
        yield InputError(f"layer {node.name}", "no mask", f"that of {node.masks[0]}", hint)


def _keeps_steps(node: Node) -> bool:
    return node.outputs[:-1] == node.inputs[:-1]


def _leading_to_a_user_of_masks(nodes: Sequence[Node]) -> set[str]:
    found: set[str] = set()
    for node in reversed(nodes):
        if node.layer.mask == "uses" or (node.name in found and _keeps_steps(node)):
            found.update(node.sources)
    return found
