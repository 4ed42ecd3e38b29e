"""A calibrated server's profile in the simulator."""

import json
from pathlib import Path

import pytest

import cascade
from cascade import CascadeError

SAMPLE = Path(__file__).parents[1] / "formats/v1/server.json"
STEPS = json.loads(SAMPLE.read_text())["steps"]
TIERS = {
    "kv_bytes_per_token": 1000,
    "dram_gb": 1,
    "dram": {"overhead_s": 0.01, "gb_per_s": 0.01},
    "nvme": {"overhead_s": 0, "gb_per_s": 0.001},
}


def edited(tmp_path, **changes):
    (path := tmp_path / "server.json").write_text(json.dumps({**json.loads(SAMPLE.read_text()), **changes}))
    return path


def test_version_1_brings_its_engine_and_predicts_its_own_probe(table_trace):
    scenario = cascade.Scenario(trace=table_trace((0, 1024, 1)), hardware=SAMPLE)
    assert (scenario.instances, scenario.chunk_size, scenario.max_batch_size, scenario.max_model_len) == (
        1,
        128,
        32,
        8192,
    )
    assert scenario.replace(chunk_size=64, instances=2).chunk_size == 64
    assert cascade.Scenario.from_yaml(scenario.to_yaml()) == scenario
    result, profile = cascade.simulate(scenario), json.loads(SAMPLE.read_text())
    (probe,) = (probe for probe in profile["probes"] if probe["tokens"] == 1024)
    assert result.requests["ttft_s"][0] + profile["request_overhead_s"] == pytest.approx(probe["fitted_s"])
    assert "1 × HuggingFaceTB/SmolLM2-135M-Instruct, simulated from server.json" in repr(result)


def test_restores_take_the_measured_time(tmp_path):
    rows = (
        {"timestamp": at, "input_length": 1025, "output_length": 1, "hash_ids": ids}
        for at, ids in ((0, [1, 2, 3]), (60_000, [4, 5, 6]), (120_000, [1, 2, 7]))
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cascade.simulate(cascade.Scenario(trace=trace, hardware=edited(tmp_path, tiers=TIERS), hbm_kv_tokens=1040))
    assert result.requests.select("dram_tokens", "restore_s").row(2) == pytest.approx((1024, 0.01 + 1024 * 1e-4))
    assert result.provenance["assumed_figures"] == ["nvme_gb"]


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        ({"model": "llama3-70b"}, {}, "Leave model unset"),
        ({"dram_gb": 10}, {}, "Calibrate with --lmcache-url"),
        ({"nvme_gb": 10}, {"tiers": {**TIERS, "nvme": None}}, "Calibrate with --lmcache-url"),
        ({}, {"steps": {"tokens": [1]}}, "steps.by_tokens_s is missing"),
        ({}, {"steps": STEPS | {"by_tokens_s": [0.1]}}, r"steps.tokens has \d+ values and 1 times"),
        ({}, {"steps": STEPS | {"tokens": [2, 1]}}, "steps.tokens must be two or more rising values"),
        ({}, {"engine": {"policy": "edf"}}, "engine.chunk_size is missing"),
        ({}, {"engine": {"chunk_size": "many"}}, "engine.chunk_size"),
    ],
)
def test_what_the_profile_cannot_answer(tmp_path, table_trace, fields, changes, message):
    with pytest.raises(CascadeError, match=message):
        cascade.simulate(
            cascade.Scenario(trace=table_trace((0, 10, 1)), hardware=edited(tmp_path, **changes), **fields)
        )
