"""Small choices that the other strategies are made of."""

from hypothesis import strategies as st

rarely = st.sampled_from([False, False, False, True])
mostly = rarely.map(lambda flag: not flag)


def between(low, high):
    return st.integers(0, 997).map(lambda step: low + (high - low) * step / 997)


def maybe(strategy):
    return st.one_of(st.none(), st.none(), strategy)


def evenly(*strategies):
    """Unlike `st.one_of`, it gives each the same chance, and so a repeated one more."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)
