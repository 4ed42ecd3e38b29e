"""A run's key in the cache: its scenario, the content of its files, and the code that simulates it."""

import hashlib
import json
import uuid
from functools import cache
from pathlib import Path

import numpy as np

from cascade import catalog, locations
from cascade.cache import checksum_at
from cascade.models.sources import load_model
from cascade.scenario import Scenario, scenario_fields
from cascade.scheduler.policies import snapshot_of
from cascade.traces.loading import checksum_of
from cascade.traces.trace import Trace
from cascade.workload import depends_on_seed

# These only ask for runs or show them. Any other file, new ones too, counts as able to change a run.
_BYSTANDERS = (
    *("charts", "cli", "figures", "live", "notebooks", "widgets", "claims.yaml", "commands", "jupyter"),
    *("runs/batch.py", "runs/capacity.py", "runs/explanation.py", "runs/one_request.py", "runs/perfetto.py"),
    *("runs/recordings.py", "runs/simulation.py", "runs/sweep.py", "runs/validation.py", "runs/splits.py"),
    *("runs/capacity_problems.py", "runs/fitting.py", "runs/points.py", "runs/search.py", "runs/session_timeline.py"),
    *("runs/rules.py", "runs/trials.py", "runs/tuning.py", "runs/intervals.py", "runs/bounds.py", "runs/planning"),
    *("runs/exporting.py", "runs/least_work.py"),
)


@cache
def code_version(package: Path = locations.PACKAGE, data: Path = locations.DATA) -> str:
    digest = hashlib.sha256(np.__version__.encode())  # its random streams make the synthetic traces
    for root, patterns in ((package, ["*.py"]), (data, ["*.yaml", "*.json"])):
        for path in sorted(path for pattern in patterns for path in root.rglob(pattern)):
            if not any(path.is_relative_to(root / name) for name in _BYSTANDERS):
                digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


class Keys:
    """Makes the keys of one batch, reading each of its files once."""

    def __init__(self) -> None:
        self._checksum = cache(checksum_at)
        self._model = cache(lambda name: repr(load_model(name)))

    def of(self, scenario: Scenario, purpose: str = "run") -> str:
        fields, snapshot = scenario_fields(scenario), snapshot_of(scenario.policy)
        trace = self.trace_checksum(scenario)
        if not (depends_on_seed(scenario) or scenario.qps or catalog.is_drawn(fields["trace"], fields["paper_traces"])):
            del fields["seed"]  # qps may draw a file's arrivals
        parts = {
            "purpose": purpose,
            "code": code_version(),
            "scenario": fields,
            "trace": trace,
            "model": self._model(scenario.model),
            "hardware": [
                name in catalog.hardware_names() or self._checksum(name)
                for name in (scenario.hardware, scenario.prefill_pool.hardware)
            ],
            "policy": snapshot and (uuid.uuid4().hex if snapshot.has_plain_hooks else snapshot.fingerprint),
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def trace_checksum(self, scenario: Scenario) -> str | None:
        """None for a synthetic trace's name: the seed and the code determine its content."""
        if isinstance(scenario.trace, Trace):
            return scenario.trace.checksum
        return checksum_of(scenario.trace, scenario.paper_traces, self._checksum)
