"""Screening disaggregated layouts. Each pool is sized beside a roomy other, so pairs of layouts need no runs."""

import itertools
import math
from collections.abc import Iterable, Sequence

from cascade.errors import CascadeError
from cascade.profiles.deployment import deploy
from cascade.runs.planning.layouts import Failure
from cascade.runs.planning.sizer import MOST_FAILING, NEAR_COST, Sizer
from cascade.runs.planning.space import STOCK, Space
from cascade.runs.trials import Steps
from cascade.scenario import Scenario

_POOL_CHOICES = 2  # the best layouts of each pool that are combined

Pair = tuple[Scenario, Scenario]  # to decode, and to prefill


def split_contenders(sizer: Sizer, gpu: str, together: Scenario | None) -> Steps[list[Scenario]]:
    """Cheapest first. `together` is the best guess at a roomy pool of either kind."""
    space, layouts = sizer.space, sizer.space.layouts
    decodes = [one for layout in layouts.by_gpu[gpu] if layout.can_decode and (one := space.together(layout, STOCK))]
    prefills = [
        one for layout in layouts.to_prefill[gpu] if layout.can_prefill and (one := space.together(layout, STOCK))
    ]
    guesses = [(together, together)] if together and layouts.is_prefill_alike else []
    guesses += zip(reversed(decodes), itertools.cycle(reversed(prefills)))  # the widest are the quickest

    failing = []
    for start in _joined(space, guesses)[:MOST_FAILING]:
        roomy = yield from sizer.grown(start, space.pools(start), sizer.short)
        if not roomy.shortfall:
            pairs = yield from _best_pairs(sizer, roomy.scenario, decodes, prefills)
            return sorted(_joined(space, pairs), key=space.cost)
        failing.append(roomy)
    return [min(failing, key=lambda trial: trial.strain).scenario] if failing else []


def _best_pairs(
    sizer: Sizer, roomy: Scenario, decodes: Sequence[Scenario], prefills: Sequence[Scenario]
) -> Steps[list[Pair]]:
    by_prefill = yield from sizer.screened(
        _joined(sizer.space, ((roomy, one) for one in prefills)), "prefill_instances"
    )
    best_prefills = [trial.scenario.prefill_pool for trial in by_prefill[:_POOL_CHOICES]]
    ample = best_prefills[0].model_copy(update={"instances": math.ceil(NEAR_COST * best_prefills[0].instances)})
    by_decode = yield from sizer.screened(_joined(sizer.space, ((one, ample) for one in decodes)))
    return list(itertools.product([trial.scenario for trial in by_decode[:_POOL_CHOICES]], best_prefills))


def _joined(space: Space, pairs: Iterable[Pair]) -> list[Scenario]:
    joined = []
    for decode, prefill in pairs:
        try:
            deploy(candidate := space.split(decode, prefill))
        except CascadeError as error:
            space.layouts.note_failure(decode, Failure(math.inf, str(error)))
        else:
            joined.append(candidate)
    return list(dict.fromkeys(joined))
