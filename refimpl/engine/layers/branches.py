"""Branches in a list of steps.

`keep` puts a value into the pass's memory, and `recall` later takes it up again. Backward, the two
swap roles: a value that was used twice gets the sum of both gradients.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.engine.layers import Output
from refimpl.weights import Array

Memory = dict[Any, Any]


def read_input(x: Array, *, name: str, memory: Memory) -> Output:
    """A model with only one input is given the array itself."""
    return memory.get(name, x), lambda dy: None, None


def keep(x: Array, *, name: str, memory: Memory) -> Output:
    memory[name] = x

    def backward(dy: Array | None) -> Array:
        gradients = memory.pop(("gradients", name), [])
        return functools.reduce(operator.add, gradients if dy is None else [dy, *gradients])

    return x, backward, None


def recall(x: Array, *, names: Sequence[str], memory: Memory) -> Output:
    """y = the value of that name, or a list of several. It ignores x, which so gets no gradient."""
    values = [memory[name] for name in names]

    def backward(dy: Any) -> None:
        for name, gradient in zip(names, dy if len(names) > 1 else [dy], strict=True):
            memory.setdefault(("gradients", name), []).append(gradient)

    return values if len(names) > 1 else values[0], backward, None


def add(xs: Sequence[Array]) -> Output:
    """y = Σ xᵢ, so each dxᵢ = dy."""
    y = functools.reduce(operator.add, _aligned(xs))
    return y, lambda dy: [_shrunk(dy, x) for x in xs], None


def multiply(xs: Sequence[Array]) -> Output:
    """y = Π xᵢ, so dxᵢ = dy times all the others."""
    factors = _aligned(xs)

    def backward(dy: Array) -> list[Array]:
        others = (factors[:i] + factors[i + 1 :] for i in range(len(xs)))
        pairs = zip(others, xs, strict=True)
        return [_shrunk(functools.reduce(operator.mul, rest, dy), x) for rest, x in pairs]

    return functools.reduce(operator.mul, factors), backward, None


def concatenate(xs: Sequence[Array], *, axis: int) -> Output:
    ends = np.cumsum([x.shape[axis] for x in xs[:-1]])
    return np.concatenate(xs, axis), lambda dy: np.split(dy, ends, axis), None


def _aligned(xs: Sequence[Array]) -> list[Array]:
    return [_with_rank(x, max(each.ndim for each in xs)) for x in xs]


def _with_rank(x: Array, rank: int) -> Array:
    return np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim)))


def _shrunk(dy: Array, x: Array) -> Array:
    """Sums over the axes along which x was stretched."""
    sizes = zip(dy.shape, _with_rank(x, dy.ndim).shape, strict=True)
    axes = tuple(axis for axis, (wide, own) in enumerate(sizes) if wide != own)
    return (dy.sum(axis=axes) if axes else dy).reshape(x.shape)


def shared(function: Callable[..., Output], x: Array, *weights: Array, **settings: Any) -> Output:
    """For weights that a later step uses too. Its gradient is there already, and this one adds."""
    y, backward, gradient = function(x, *weights, **settings)

    def adding(dy: Array, *totals: Array) -> None:
        assert gradient
        parts = [np.empty_like(total) for total in totals]
        gradient(dy, *parts)
        for total, part in zip(totals, parts, strict=True):
            total += part

    return y, backward, adding if gradient else None
