"""Options that several commands share, handed over as one record."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

Command = Callable[..., Any]


def option_group(name: str, record: Any, *options: Command) -> Callable[[Command], Command]:
    """A decorator that adds `options`, one for each field of `record`, as the argument `name`."""

    def add_options(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(record)}
            return command(**values, **{name: record(**fields)})

        return functools.reduce(lambda wrapped, add: add(wrapped), reversed(options), gathered)

    return add_options
