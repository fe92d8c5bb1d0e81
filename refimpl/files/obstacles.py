"""All that keeps a Keras model from being described, gathered into one error."""

import contextlib
from collections.abc import Iterator

from refimpl.errors import InputError
from refimpl.files.reading import naming

OWN_GRADIENTS = (
    "To keep the model as it is, use its own gradients: tff_backend.check(...) takes any TFF "
    "model, and refimpl.ExternalModel any function that gives gradients."
)


class Obstacles:
    """Errors that are noted and not raised, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self._errors: dict[str, InputError] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, where: str, expected: str, found: str, hint: str) -> None:
        """A layer that is used twice meets the same obstacle twice, so a place counts once."""
        self._errors.setdefault(where, InputError(where, expected, found, hint))

    @contextlib.contextmanager
    def noted(self, place: str = "") -> Iterator[None]:
        """An error ends the block, and is kept, with `place` in front of it."""
        try:
            with naming(place) if place else contextlib.nullcontext():
                yield
        except InputError as error:
            self.add(error.where, error.expected, error.found, error.hint)

    def error(self) -> InputError:
        """The first obstacle, with the others in its hint."""
        first, *others = self._errors.values()
        lines = [first.hint, *(f"Also {other}" for other in others), OWN_GRADIENTS]
        return InputError(first.where, first.expected, first.found, "\n".join(lines))
