"""The ways in which correct programs differ. docs/conventions.md gives each one's formula."""

from dataclasses import dataclass, fields

from refimpl.descriptions.fields import Description, one_of, optional

# Each convention's choices, with TFF's first.
CHOICES = {
    "client_optimizer": ("tff", "pytorch", "keras"),
    "server_optimizer": ("tff", "pytorch", "flower", "paper", "keras"),
    "variance": ("biased", "unbiased on images", "unbiased"),
    "probabilities": ("clipped", "unclipped"),
    "count": ("seen", "dataset"),
}


@dataclass(frozen=True, kw_only=True)
class Conventions(Description):
    """Which framework's formulas a run follows, where correct frameworks differ.

    If a field is None, backends follow TFF, and `check` accepts any choice and says which it saw.
    `variance` is the variance that BatchNorm tracks. `probabilities` is whether a cross-entropy
    clips them. `count` is whether a client counts by its examples over all epochs, or by the
    length of its dataset.
    """

    client_optimizer: str | None = None
    server_optimizer: str | None = None
    variance: str | None = None
    probabilities: str | None = None
    count: str | None = None

    checks = {name: optional(one_of(*choices)) for name, choices in CHOICES.items()}

    @classmethod
    def tff(cls) -> "Conventions":
        """Only TFF's pass."""
        return cls(**{name: choices[0] for name, choices in CHOICES.items()})

    @property
    def departures(self) -> dict[str, str]:
        """Those that are stated, and are not TFF's."""
        stated = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: it for name, it in stated.items() if it not in (None, CHOICES[name][0])}
