"""The search for a plan, GPU by GPU: screen the layouts, tune the near ones, and confirm each answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cascade.runs.planning.layouts import describe
from cascade.runs.planning.sizer import NEAR_COST, Sizer, resized
from cascade.runs.planning.space import STOCK
from cascade.runs.planning.two_pools import split_contenders
from cascade.runs.rules import SERVICE
from cascade.runs.trials import Steps, Trial, side_by_side, tried
from cascade.scenario import Scenario

_SCREENING_SHARE = 0.3  # of the work, roughly


class Division(NamedTuple):
    """A plan has one answer for each."""

    gpu: str
    is_stock: bool
    is_split: bool


class Answer(NamedTuple):
    candidate: Scenario
    as_asked: Trial
    stressed: Trial


class Finder:
    """`answers` has the best that are confirmed so far, whenever the search is stopped."""

    def __init__(self, sizer: Sizer, gpus: Sequence[str]) -> None:
        self.answers: dict[Division, Answer] = {}
        self.done_share = 0.0
        self._sizer, self._space, self._gpus = sizer, sizer.space, gpus

    def search(self) -> Steps[None]:
        yield from side_by_side({gpu: self._on(gpu) for gpu in self._gpus})

    def _on(self, gpu: str) -> Steps[None]:
        space = self._space
        policy = STOCK if STOCK in space.policies else space.policies[0]
        layouts = [layout for layout in space.layouts.by_gpu[gpu] if layout.can_prefill and layout.can_decode]
        layouts.sort(key=lambda layout: space.cost(layout.scenario.replace(instances=layout.fewest_instances)))
        starts = [] if space.is_split_only else [one for layout in layouts if (one := space.together(layout, policy))]
        screened = yield from self._sizer.screened(starts)
        cheapest = screened[0].scenario if screened and not screened[0].shortfall else None
        yield from self._confirm(cheapest)
        self.done_share += _SCREENING_SHARE / len(self._gpus)
        contenders = [trial.scenario for trial in screened]
        yield from side_by_side({"one": self._together(contenders), "two": self._split(gpu, cheapest)})
        self.done_share += (1 - _SCREENING_SHARE) / len(self._gpus)

    def _together(self, contenders: list[Scenario]) -> Steps[None]:
        """Each side also tries the other's best, so that luck in the search does not pass for the hook's worth."""
        space, best_of, has_stock = self._space, self._sizer.best_of, STOCK in self._space.policies
        stock = (yield from best_of(contenders, [STOCK])) if has_stock else None
        yield from self._confirm(stock)
        if not (policies := [name for name in space.policies if name != STOCK]):
            return
        if stock:
            contenders = [stock, *(one for one in contenders if describe(one) != describe(stock))]
        hooked = yield from best_of([start for one in contenders if (start := space.under(one, policies[0]))], policies)
        yield from self._confirm(hooked)
        if hooked and has_stock and space.cost(hooked) < (ceiling := space.cost(stock) if stock else math.inf):
            yield from self._confirm((yield from best_of([hooked.replace(policy=STOCK)], [STOCK], ceiling)))

    def _split(self, gpu: str, together: Scenario | None) -> Steps[None]:
        space = self._space
        if space.may_split:
            contenders = yield from split_contenders(self._sizer, gpu, together)
            near = [one for one in contenders if not together or space.cost(one) <= NEAR_COST * space.cost(together)]
            yield from self._confirm((yield from self._sizer.best_of(near, [STOCK])))

    def _confirm(self, candidate: Scenario | None) -> Steps[None]:
        """On the whole trace, both with headroom and as asked. A tier that it can do without is dropped."""
        if candidate is None:
            return
        space, sizer, pools = self._space, self._sizer, self._space.pools(candidate)
        passing = yield from sizer.grown(candidate, pools, None, stride=0.05)
        if passing.shortfall:
            return
        smallest, _ = yield from sizer.shrunk(passing, pools, None)
        for option in [
            *space.with_fewer_tiers(smallest.scenario),
            smallest.scenario,
            resized(smallest.scenario, pools, 1),
        ]:
            (stressed,) = yield from sizer.judged([option])
            if stressed.shortfall:
                continue
            (as_asked,) = yield from tried([space.deployed(option)], SERVICE)
            if not as_asked.shortfall:
                division = Division(option.hardware, option.policy == STOCK, option.prefill_instances > 0)
                if division not in self.answers or space.cost(option) <= space.cost(self.answers[division].candidate):
                    self.answers[division] = Answer(option, as_asked, stressed)
                return
