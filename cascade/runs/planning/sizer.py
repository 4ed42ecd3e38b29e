"""Sizing and tuning candidates: on a short window to screen them, and on a longer one to choose among them."""

import math
from collections.abc import Sequence

from cascade.charts.labels import size_label
from cascade.runs.capacity_problems import what_fails
from cascade.runs.jobs import loaded_trace
from cascade.runs.planning.layouts import Failure, describe
from cascade.runs.planning.space import Space
from cascade.runs.planning.windows import Window, busiest
from cascade.runs.rules import SERVICE
from cascade.runs.search import is_hopeless
from cascade.runs.trials import Steps, Trial, tried
from cascade.runs.tuning import tune
from cascade.scenario import Scenario

NEAR_COST = 1.35  # times the cheapest; a layout that costs more with its first settings is not tuned
MOST_FAILING = 3  # layouts that are tuned although they fail with their first settings

_SCREENING, _TUNING = (6000, 300), (25_000, 1200)  # a window's least requests and seconds
_NEAR_MISS = 3  # in strain
_MOST_INSTANCES = 1024


class Sizer:
    def __init__(self, space: Space) -> None:
        self.space, self.tested, base = space, set[Scenario](), space.layouts.reference
        self.short, self.long = (busiest(base, loaded_trace(base), *size) for size in (_SCREENING, _TUNING))

    def judged(
        self, candidates: Sequence[Scenario], window: Window | None = None, more: float = 1
    ) -> Steps[list[Trial]]:
        """With headroom. Each trial keeps its candidate as its scenario."""
        runs = [self.space.stressed(candidate, more) for candidate in candidates]
        trials = yield from tried([window.of(run) for run in runs] if window else runs, SERVICE)
        self.tested.update(candidates)
        for run, trial in zip(runs, trials, strict=True):
            if trial.shortfall:
                sentence = f"With {size_label(run)} on {describe(run)}, {what_fails(trial.summary, SERVICE)}"
                self.space.layouts.note_failure(run, Failure(trial.strain, sentence))
        return [trial._replace(scenario=candidate) for candidate, trial in zip(candidates, trials, strict=True)]

    def screened(self, starts: Sequence[Scenario], pool: str = "instances") -> Steps[list[Trial]]:
        """Those near the cheapest, each with the pool at its smallest, cheapest first; and then the near misses."""
        space, passing, failing, ceiling = self.space, list[Trial](), list[Trial](), math.inf
        pools = [] if pool in space.held else [pool]

        def instance_cost(candidate: Scenario) -> float:
            return space.cost(resized(candidate, [pool], 1)) - space.cost(candidate)

        def pool_cost(trial: Trial) -> float:
            return instance_cost(trial.scenario) * int(getattr(trial.scenario, pool))

        def at_ceiling(candidate: Scenario) -> list[Scenario]:
            size = int(ceiling / instance_cost(candidate))
            return [candidate.replace(**{pool: size})] if size > space.too_few(candidate, pool) else []

        for start in starts:
            if not (passing and pools):
                trial = yield from self.grown(start, pools, self.short)
            elif largest := at_ceiling(start):
                (trial,) = yield from self.judged(largest, self.short)
            else:
                continue
            if trial.shortfall:
                failing.append(trial)
            else:
                smallest, _ = yield from self.shrunk(trial, pools, self.short, stride=0.25)
                passing.append(smallest)
                ceiling = min(ceiling, NEAR_COST * pool_cost(smallest))
        # A layout that came before the cheapest may be dear only for its first settings, so it too can be a near miss.
        dear = [one for trial in passing if pools and pool_cost(trial) > ceiling for one in at_ceiling(trial.scenario)]
        failing += yield from self.judged(dear, self.short)
        passing.sort(key=lambda trial: (pool_cost(trial), trial.strain))
        failing.sort(key=lambda trial: trial.strain)
        near = [trial for trial in failing if trial.strain < _NEAR_MISS or not (passing and pools)]
        return [*(trial for trial in passing if pool_cost(trial) <= ceiling), *near[:MOST_FAILING]]

    def best_of(
        self, contenders: Sequence[Scenario], policies: Sequence[str], ceiling: float = math.inf
    ) -> Steps[Scenario | None]:
        """The cheapest below the ceiling, once each is tuned at the size at which it would beat those before it."""
        best = None
        for contender in contenders:
            if (start := self._cheaper_than(contender, ceiling)) is None:
                continue
            pools = self.space.pools(start) if ceiling == math.inf else []
            trial = yield from self.grown(start, pools, self.long, stride=0.1)
            if tuned := (yield from self._tuned(trial, policies)):
                best, ceiling = tuned, self.space.cost(tuned)
        return best

    def grown(self, start: Scenario, pools: Sequence[str], window: Window | None, stride: float = 1) -> Steps[Trial]:
        """The first size that passes; or else, once more instances stop helping, the first that came about as near."""
        candidate, trials = start, list[Trial]()
        while True:
            trials += yield from self.judged([candidate], window)
            if not (last := trials[-1]).shortfall:
                return last
            sizes = {pool: getattr(candidate, pool) for pool in pools}
            if max(sizes.values(), default=math.inf) >= _MOST_INSTANCES or (
                trials[1:] and is_hopeless(last.summary, SERVICE)
            ):
                least = min(trial.strain for trial in trials)
                return next(trial for trial in trials if trial.strain <= NEAR_COST * least)
            share = min(1, stride * 2 ** (len(trials) - 1))
            candidate = candidate.replace(**{pool: size + math.ceil(share * size) for pool, size in sizes.items()})

    def shrunk(
        self, passing: Trial, pools: Sequence[str], window: Window | None, stride: float = 0
    ) -> Steps[tuple[Trial, Trial | None]]:
        """The smallest that passes, pool by pool; and the nearest to passing of those one instance smaller."""
        for pool in pools:
            step, too_few = (
                max(1, int(stride * getattr(passing.scenario, pool))),
                self.space.too_few(passing.scenario, pool),
            )
            is_bracketed = False
            while (size := getattr(passing.scenario, pool)) - too_few > 1:
                guess = (size + too_few) // 2 if is_bracketed else max(size - step, too_few + 1)
                (trial,) = yield from self.judged([passing.scenario.replace(**{pool: guess})], window)
                if trial.shortfall:
                    too_few, is_bracketed = guess, True
                else:
                    passing, step = trial, 2 * step
        smaller = [resized(passing.scenario, [pool], -1) for pool in self._reducible(passing.scenario, pools)]
        nearest = min((yield from self.judged(smaller, window)), key=lambda trial: trial.strain, default=None)
        if nearest and not nearest.shortfall:  # one pool's shrinking has eased the other
            return (yield from self.shrunk(nearest, pools, window))
        return passing, nearest

    def _tuned(self, start: Trial, policies: Sequence[str]) -> Steps[Scenario | None]:
        best = None

        def advance(passing: Trial) -> Steps[Trial | None]:
            nonlocal best
            smallest, failing = yield from self.shrunk(passing, self.space.pools(passing.scenario), self.long)
            best = smallest.scenario
            return failing

        if failing := (start if start.shortfall else (yield from advance(start))):
            yield from tune(failing, self.space.axes(policies), lambda others: self.judged(others, self.long), advance)
        return best

    def _cheaper_than(self, candidate: Scenario, ceiling: float) -> Scenario | None:
        while self.space.cost(candidate) >= ceiling:
            if not (pools := self._reducible(candidate, self.space.pools(candidate))):
                return None
            candidate = resized(candidate, [max(pools, key=dict(candidate).__getitem__)], -1)
        return candidate

    def _reducible(self, candidate: Scenario, pools: Sequence[str]) -> list[str]:
        return [pool for pool in pools if getattr(candidate, pool) - 1 > self.space.too_few(candidate, pool)]


def resized(candidate: Scenario, pools: Sequence[str], change: int) -> Scenario:
    return candidate.replace(**{pool: getattr(candidate, pool) + change for pool in pools})
