"""The fewest settings that make the port give the source's outputs.

Faults come together, and one that is put right may not bring the output nearer on its own. So the
search keeps every choice of settings that it has tried, and goes on from the most promising.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refimpl.checking.outputs import thresholds
from refimpl.checking.outputs.edits import Choice, Numbers, Setting
from refimpl.checking.outputs.fitting import fit
from refimpl.checking.outputs.measuring import Bench, Gap, Pair
from refimpl.descriptions.shapes import values_in
from refimpl.errors import InputError
from refimpl.weights import Array


@dataclass(eq=False)
class Trial:
    bench: Bench
    choice: Choice
    pairs: dict[int, Pair]

    @cached_property
    def distances(self) -> dict[int, float]:
        return {number: pair.distance for number, pair in self.pairs.items()}

    @cached_property
    def misfit(self) -> float:
        """In logarithms, so that making one layer exact outweighs bringing several nearer."""
        logs = [math.log(min(it, 1e9) + thresholds.CLOSED) for it in self.distances.values()]
        return sum(logs) if logs else math.inf

    @property
    def cost(self) -> float:
        """A fitted number can mimic other faults in part, so each has a price of its own."""
        fitted = sum(map(len, _fitted_numbers(self.choice).values()))
        return self.misfit + thresholds.PRICE_OF_A_SETTING * (len(self.choice) + fitted)

    @cached_property
    def gaps(self) -> dict[int, Gap]:
        return self.bench.gaps(self.choice, self.pairs)

    @cached_property
    def near(self) -> set[int]:
        limit = self.bench.tolerance or thresholds.LARGEST_ALLOWANCE
        # The distance is a share of the typical value, and the limit one of the largest.
        return {number for number, distance in self.distances.items() if distance <= 10 * limit}

    def reproduces(self, numbers: set[int]) -> bool:
        return numbers <= self.near and numbers <= self.reproduced

    @cached_property
    def reproduced(self) -> set[int]:
        limit = self.bench.tolerance or thresholds.LARGEST_ALLOWANCE
        return {it for it in self.near if self.gaps[it].size <= min(self.gaps[it].allowance, limit)}

    @property
    def differing(self) -> list[int]:
        """The arrays that count against the port."""
        closes = self.gaps[self.bench.last].agrees
        return [
            number
            for number, gap in self.gaps.items()
            if not (gap.agrees or (closes and self.distances[number] > thresholds.UNRELATED))
        ]

    @property
    def closes(self) -> bool:
        return self.reproduces({self.bench.last}) and not self.differing


class Search:
    def __init__(self, bench: Bench, settings: Sequence[Setting]) -> None:
        self.bench, self.settings = bench, settings
        self.tried: dict[frozenset, Trial] = {}
        self.passes = 0
        self.pytorch = {it: it.in_pytorch for it in settings if it.in_pytorch}
        self.start = self.trial({})

    def trial(self, choice: Choice) -> Trial:
        if (key := frozenset(choice.items())) not in self.tried:
            pairs = self._run(choice).pairs.items()
            # The residuals of every layer in every trial would fill the memory.
            lean = {number: pair._replace(residual=np.empty(0)) for number, pair in pairs}
            self.tried[key] = Trial(self.bench, choice, lean)
        return self.tried[key]

    def explanation(self) -> Trial:
        """Its settings reproduce some array that the port does not, and each of them is needed."""
        best = self._best()
        wanted = best.reproduced
        if not wanted > self.start.reproduced:
            return self.start
        best = self._pruned(best, wanted)
        for setting in best.choice:
            best = self._tidied(best, setting, wanted)
        decisive = [it for it in best.choice if self._is_decisive(best, it, wanted)]
        return self.trial({setting: best.choice[setting] for setting in decisive})

    def rivals(self, best: Trial, setting: Setting) -> Iterator[tuple[Setting, object]]:
        """What could take the setting's place, and reproduce as much."""
        rest = _without(best.choice, setting)
        for other in (it for it in self.settings if it not in rest):
            trials = [self.trial({**rest, other: value}) for value in other.usual]
            if other is setting and setting.starts:
                values = _other_numbers(best.choice[setting])
                trials += [self.trial({**rest, setting: value}) for value in values]
                # The other fitted numbers may be making up for a slightly wrong value here.
                trials = [self._fitted(it, _fitted_numbers(rest), best.reproduced) for it in trials]
            elif other.starts and setting.starts:
                trials.append(
                    self._fitted(self.trial(rest), {other: other.starts[0]}, best.reproduced)
                )
            rivals = (
                it for it in trials if it.choice.get(other) not in (None, best.choice.get(other))
            )
            found = dict.fromkeys(
                it.choice[other] for it in rivals if it.reproduces(best.reproduced)
            )
            yield from ((other, value) for value in list(found)[:2])

    def _run(self, choice: Choice) -> Trial:
        changed = [(setting.kind, name) for setting in choice for name in setting.where]
        if len(set(changed)) < len(changed):  # a layer has only one way to pad
            return Trial(self.bench, choice, {})
        self.passes += 1
        try:
            return Trial(self.bench, choice, self.bench.pairs(choice))
        except InputError:  # it changes only some of the uses of a shared layer
            if not choice:
                raise
            return Trial(self.bench, choice, {})

    def _best(self) -> Trial:
        model = self.bench.port.model
        values = model.size // 10 + len(self.bench.arrays[-1]) * sum(map(values_in, model.shapes))
        budget = np.clip(
            thresholds.MOST_VALUES // values, thresholds.FEWEST_PASSES, thresholds.MOST_PASSES
        )
        # Most ports have all of Keras's defaults where the source has PyTorch's, or none of them.
        likely = self.trial(self.pytorch)
        for trial in itertools.chain([likely], map(self._nearest, [likely, self.start])):
            if trial.closes:
                return trial
        explored: set[Trial] = set()
        while self.passes < budget:
            waiting = [it for it in (likely, self.start) if it not in explored]
            waiting = waiting or [it for it in self.tried.values() if it not in explored]
            if not waiting:
                break
            explored.add(here := min(waiting, key=lambda it: it.cost))
            if (nearest := self._nearest(here)).closes:
                return nearest
            # Fits are dear. They wait until no usual value helps, and leave passes for the rest.
            is_stuck = here.cost <= nearest.cost and self.passes < 3 * len(self.tried) + budget / 4
            for fitted in self._fits(here) if is_stuck or here in (likely, self.start) else ():
                if fitted.closes:
                    return fitted
                if fitted.misfit < here.misfit - thresholds.PRICE_OF_A_SETTING:
                    self.tried[frozenset(fitted.choice.items())] = fitted
                if self.passes >= budget:
                    break
        return min(self.tried.values(), key=lambda it: it.cost)

    def _nearest(self, here: Trial) -> Trial:
        """The best of the choices that differ from this one in one setting, or in all padding."""
        fewer = [_without(here.choice, setting) for setting in self.settings]
        other = [{**here.choice, it: value} for it in self.settings for value in it.usual]
        padding = {it: value for it, value in self.pytorch.items() if it.kind == "padding-side"}
        choices = [*fewer, *other, {**here.choice, **padding}]
        return min(map(self.trial, choices), key=lambda it: it.misfit)

    def _fits(self, here: Trial) -> Iterator[Trial]:
        """Each number alone, and then all together: to the output, and to the first open layer."""
        if not here.pairs:
            return
        open_layers = [it for it in here.pairs if not here.reproduces({it})]
        numeric = [setting for setting in self.settings if setting.starts]
        present = {it: here.choice.get(it, it.starts[0]) for it in numeric}
        starts = [
            {it: tuple(np.repeat(present[it], len(form) // len(present[it])))}
            for it in numeric
            for form in it.starts
            if len(form) >= len(present[it])
        ]
        for target in dict.fromkeys([*open_layers[:1], self.bench.last]):
            for start in starts + [present] * (len(present) > 1):
                yield self._fitted(here, start, {target})

    def _fitted(self, here: Trial, start: dict[Setting, Numbers], targets: set[int]) -> Trial:
        """With the numbers in `start` fitted to the last of the `targets`."""
        ends = np.cumsum([len(value) for value in start.values()])
        pair = here.pairs.get(target := max(targets))
        if not (start and pair) or len(np.unique(pair.theirs)) < ends[-1] + thresholds.SPARE_VALUES:
            return here

        def choice(numbers: Array) -> Choice:
            values = (tuple(part.tolist()) for part in np.split(numbers, ends[:-1]))
            return {**here.choice, **dict(zip(start, values, strict=True))}

        def residual(numbers: Array) -> Array:
            found = self._run(choice(numbers)).pairs.get(target)
            if found and found.residual.shape == pair.theirs.shape:
                return found.residual
            return np.full_like(pair.theirs, np.nan)

        return self._run(choice(fit(residual, np.concatenate(list(start.values())))))

    def _pruned(self, best: Trial, wanted: set[int]) -> Trial:
        for setting in best.choice:
            for fewer in self._retuned(_without(best.choice, setting), wanted):
                if fewer.reproduces(wanted):
                    return self._pruned(fewer, wanted)
        return best

    def _retuned(self, choice: Choice, wanted: set[int]) -> Iterator[Trial]:
        """As it is, and with other numbers: a wrong one may have leant on a setting now gone."""
        yield self.trial(choice)
        numbers = {setting: value for setting, value in choice.items() if setting.starts}
        yield from (self.trial({**choice, it: value}) for it in numbers for value in it.usual)
        yield self._fitted(self.trial(choice), numbers, wanted)

    def _is_decisive(self, best: Trial, setting: Setting, wanted: set[int]) -> bool:
        """Almost any setting can nudge a gap that is only just too large under its allowance."""
        without = self.trial(_without(best.choice, setting)).distances
        return any(
            without[it] > thresholds.DECISIVE * best.distances[it] for it in wanted if it in without
        )

    def _tidied(self, best: Trial, setting: Setting, wanted: set[int]) -> Trial:
        """People type short numbers. It takes the best usual value, or else the fewest digits."""
        if not setting.starts:
            return best
        usual = [self.trial({**best.choice, setting: value}) for value in setting.usual]
        short = ({**best.choice, setting: it} for it in _roundings(best.choice[setting]))
        for trials in (sorted(usual, key=lambda it: it.misfit), map(self.trial, short)):
            if tidy := next((it for it in trials if it.reproduces(wanted)), None):
                return tidy
        return best


def _without(choice: Choice, setting: Setting) -> Choice:
    return {other: value for other, value in choice.items() if other is not setting}


def _fitted_numbers(choice: Choice) -> dict[Setting, Numbers]:
    return {it: value for it, value in choice.items() if it.starts and value not in it.usual}


def _other_numbers(numbers: Numbers) -> Iterator[Numbers]:
    """Far enough away to show that the batch does not settle them, as before a normalization."""
    yield tuple(2 * it for it in numbers)
    for at in range(len(numbers)):
        yield (*numbers[:at], numbers[at] + max(map(abs, numbers)), *numbers[at + 1 :])


def _roundings(numbers: Numbers) -> Iterator[Numbers]:
    if largest := max(map(abs, numbers)):
        first = -math.floor(math.log10(largest))
        yield from (tuple(round(it, first + more) for it in numbers) for more in range(8))
