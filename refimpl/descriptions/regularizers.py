"""The description of a weight penalty, with Keras's names."""

from dataclasses import dataclass
from typing import Any

from refimpl.descriptions.fields import Description
from refimpl.errors import check_choice, check_kind, check_number


@dataclass(frozen=True)
class L1L2(Description):
    """Adds l1·Σ|w| + l2·Σw² to what a client minimizes. As in TFF, the reported loss omits it."""

    l1: float = 0.0
    l2: float = 0.0

    checks = {"l1": check_number, "l2": check_number}


def L1(l1: float = 0.01) -> L1L2:
    return L1L2(l1=l1)


def L2(l2: float = 0.01) -> L1L2:
    return L1L2(l2=l2)


def check_regularizer(where: str, value: Any) -> L1L2:
    if isinstance(value, str):
        return L1() if check_choice(where, value, ["l1", "l2"]) == "l1" else L2()
    return check_kind(where, value, (L1L2,), "Write, for example, refimpl.regularizers.L2(1e-4).")
