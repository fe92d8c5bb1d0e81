"""What a recipe exercises, under the names that the coverage test asks for."""

import dataclasses

import refimpl as ri
from refimpl.descriptions.aggregators import built_in_parts, innermost, is_noisy, users_rule


def features(recipe):
    guards = [part for part in built_in_parts(recipe.aggregator) if hasattr(part, "norm")]
    optimizers = {"client": recipe.client_optimizer, "server": recipe.server_optimizer}
    found = {
        type(part).__name__
        for part in (recipe, *recipe.model.layers, *built_in_parts(recipe.aggregator))
    }
    found |= {
        f"{type(recipe).__name__} {recipe.weighting}",
        *_of_loss(recipe.loss),
        *_of_model(recipe.model),
    }
    for side, optimizer in optimizers.items():
        if optimizer:
            momentum = " with momentum" * bool(getattr(optimizer, "momentum", None))
            found.add(f"{side} {type(optimizer).__name__}{momentum}")
            if isinstance(optimizer, ri.SGD):
                found |= {f"SGD {n}" for n in ("nesterov", "weight_decay") if getattr(optimizer, n)}
            found |= {"PerBatch"} if isinstance(optimizer.learning_rate, ri.PerBatch) else set()
    found |= {f"adaptive {g.name}" for g in guards if isinstance(g.norm, ri.AdaptiveNorm)}
    if isinstance(last := innermost(recipe.aggregator), ri.GaussianDP | ri.Quantized):
        found.add(f"{type(last).__name__} {'with' if is_noisy(last) else 'without'} noise")
    found |= {"own rule"} if users_rule(recipe.aggregator) else set()
    return found | ({"gradient clipping"} if getattr(recipe, "gradient_clip_norm", None) else set())


def _of_loss(loss):
    kind = type(loss).__name__
    changed = [f.name for f in dataclasses.fields(loss) if getattr(loss, f.name) != f.default]
    found = {kind, *changed, f"{kind} on {'logits' if loss.from_logits else 'outputs'}"}
    return found | ({"ignore_class -1"} if getattr(loss, "ignore_class", 0) == -1 else set())


def _of_model(model):
    has = {
        "chain": not any(layer.inputs or layer.shares for layer in model.layers),
        "several inputs": len(model.inputs) > 1,
        "nested model": any(layer.name.startswith("model_") for layer in model.layers),
        "open length": None in model.input_shape,
        "a label at each step": len(model.output_shape) == 2,
        "a mask at the output": len(model.output_shape) == 2 and model.nodes[-1].masks,
    }
    shapes = {node.name: node.outputs for node in model.nodes}
    of_layers = (name for node in model.nodes for name in _of_node(node, shapes))
    return {*of_layers, *(name for name in has if has[name])}


def _of_node(node, shapes):
    layer, kind = node.layer, type(node.layer).__name__
    cell = getattr(layer, "layer", layer)
    is_merge, is_joining = len(node.sources) > 1, isinstance(layer, ri.Concatenate)
    has = {
        getattr(cell, "activation", None) or "linear": True,
        "shared weights": layer.shares and layer.weight_shapes(node.inputs),
        f"shared {kind}": layer.shares and isinstance(layer, ri.BatchNormalization),
        f"masked {kind}": node.masks and layer.mask == "uses",
        "masked merge": node.masks and is_merge,
        "stretching": is_merge and not is_joining and len({shapes[s] for s in node.sources}) > 1,
        "Concatenate on an inner axis": is_joining and layer.axis not in (-1, len(node.outputs)),
        "training=False": not getattr(layer, "training", True),
        "keepdims": getattr(layer, "keepdims", False),
        "go_backwards": getattr(cell, "go_backwards", False),
    }
    yield from (name for name in has if has[name])
    if isinstance(layer, ri.Conv1D):
        yield from ["causal"] * (layer.padding == "causal")
        yield from ["strided Conv1D"] * (layer.strides > 1)
        yield from ["dilated Conv1D"] * (layer.dilation_rate > 1)
    if isinstance(layer, ri.Normalization):
        yield "Normalization by settings" if layer.mean else "Normalization by weights"
    if isinstance(cell, ri.GRU):
        yield "reset after" if cell.reset_after else "reset before"
    if isinstance(layer, ri.Bidirectional):
        yield f"Bidirectional {layer.merge_mode}"
