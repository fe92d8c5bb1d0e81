"""What Keras says outside a layer's settings about how it trains, written into those settings."""

from collections.abc import Sequence

from refimpl.errors import InputError
from refimpl.files.keras_entries import Entry, Version, class_of, place_of, with_settings
from refimpl.files.keras_graph import Use


def as_it_trains(use: Use, uses: Sequence[Use], version: Version | None) -> Entry:
    """With the effects of a frozen model around it, and of a call with `training=False`."""
    entry, kind = use.entry, class_of(use.entry)
    if kind == "Dropout" and entry["config"].get("rate") and _is_idle(use, uses, version):
        entry = with_settings(entry, rate=0.0)
    if kind == "BatchNormalization" and entry["config"].get("trainable", True):
        if _is_idle(use, uses, version):
            entry = with_settings(entry, training=False)
        elif use.context.frozen:
            hint = "Keras updates its statistics but not its weights. Freeze it, or thaw the model."
            expected = "a frozen layer in a frozen model"
            raise InputError(place_of(entry), expected, "a thawed one", hint)
    return with_settings(entry, trainable=False) if use.context.frozen else entry


def _is_idle(use: Use, uses: Sequence[Use], version: Version | None) -> bool:
    """Whether the layer acts as at inference while the model trains.

    Keras 3.0 to 3.15 override `training=False`, and also record it for a plain call of Dropout.
    In Keras 3.16, one call's `training=False` also holds for every layer that runs after it.
    """
    if version and version < (3, 16):
        return use.context.inference and version < (3, 0)
    if not (use.context.inference or _runs_after_inference(use, uses)):
        return False
    if version is None:
        hint = (
            "Keras 3.16 honours that in training, and 3.0 to 3.15 do not. Save the model as "
            '.keras, or add the version at the top of the JSON: "keras_version": "3.15".'
        )
        expected = "Keras's version, since a call has training=False"
        raise InputError(place_of(use.entry), expected, "none", hint)
    return True


def _runs_after_inference(use: Use, uses: Sequence[Use]) -> bool:
    if not (idle := {each.name for each in uses if each.context.inference}):
        return False
    before, after = {use.name}, {use.name}
    for each in reversed(uses):
        before.update(each.sources if each.name in before else ())
    for each in uses:
        after.update([each.name] if after.intersection(each.sources) else ())
    if idle & before or idle <= after:
        return bool(idle & before)
    found = f"one beside that of {min(idle - after)}"
    hint = "In Keras 3.16 that holds for whichever layers happen to run later. Freeze this one."
    raise InputError(place_of(use.entry), "a call before or after training=False", found, hint)
