"""The arithmetic of layers. All of it follows one contract.

    function(x, *weights, **settings) -> (y, backward, gradient)

`dy` stands for ∂loss/∂y and has the shape of `y`; likewise `dx` and the rest.
`backward(dy)` returns `dx`. `gradient(dy, *out)` writes ∂loss/∂weights into the arrays `out`,
and is None where there are no weights. No function keeps state or changes its inputs.
Shapes are Keras's: the batch comes first and channels come last.
"""

from collections.abc import Callable
from typing import Any

from refimpl.weights import Array

Output = tuple[Array, Callable[[Array], Any], Callable[..., object] | None]
