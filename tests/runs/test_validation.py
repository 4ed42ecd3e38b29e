"""Simulated against measured: the accuracy on real GPUs' runs, and the reading of users' own."""

import json

import polars as pl
import pytest
from layer_tables import write_layer_tables
from typer.testing import CliRunner

import cascade
from cascade.cli.app import app
from cascade.models.sources import load_model
from cascade.profiles.overheads import Overheads, fitted_overheads, overheads_without, shipped_fit
from cascade.runs.fitting import Benchmarks
from cascade.runs.points import SHIPPED, SHIPPED_TWO_POOLS, scenario_of

ROWS = [(0.0, 900, 20), (0.01, 3000, 40), (0.02, 500, 1), (0.5, 2000, 30)]
SERVER = {"hardware": "h100", "model": "llama3.1-8b"}
AS_VALIDATED = {"tensor_parallel": 1, "weights": "bf16", "kv_dtype": "bf16", "chunk_size": 2048, "preset": "vllm"}
POINTS_HEADER = "hardware,model,tensor_parallel,concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms"


@pytest.fixture(scope="module")
def shipped():
    return cascade.validate(*SHIPPED).summary


def test_the_llama_points_are_within_their_targets(shipped):
    points = shipped[0]
    assert points["rows"] == 165
    assert points["tpot_median_absolute_error"] <= 0.06
    assert points["tpot_p90_absolute_error"] <= 0.20
    assert points["ttft_median_absolute_error"] <= 0.15
    assert abs(points["ttft_median_signed_error"]) <= 0.08


def test_the_points_of_models_with_experts_are_within_their_targets(shipped):
    points = shipped[1]
    assert [model["rows"] for model in points["by_model"]] == [151, 68, 99]
    assert points["tpot_median_absolute_error"] <= 0.15
    assert max(model["tpot_median_absolute_error"] for model in points["by_model"]) <= 0.25
    assert points["ttft_median_absolute_error"] <= 0.30


@pytest.mark.slow
def test_the_disaggregated_points_are_within_their_targets_and_as_results_quote_them():
    validation = cascade.validate(SHIPPED_TWO_POOLS)
    plain, drafting = validation.summary
    assert (plain["rows"], drafting["rows"]) == (264, 172)
    assert plain["tpot_median_absolute_error"] <= 0.20
    assert plain["ttft_median_absolute_error"] <= 0.45
    assert {each["framework"]: each["rows"] for each in plain["by_framework"]} == {
        "sglang": 87,
        "trtllm": 163,
        "vllm": 14,
    }
    assert "under sglang" in repr(validation)
    for errors, quoted in ((plain, shipped_fit()["two_pools"]), (drafting, shipped_fit()["with_drafts"])):
        for name in ("ttft_median_signed_error", "tpot_median_absolute_error"):
            assert errors[name] == pytest.approx(quoted[name], abs=0.001)


def test_a_point_with_two_pools_and_drafts_sets_their_fields():
    point = {"model": "deepseek-ai/DeepSeek-R1", "hardware": "b200", "tensor_parallel": 8, "concurrency": 8}
    point |= {"input_tokens": 100, "output_tokens": 10, "workers": "3", "prefill_workers": "2.0", "speculation": "2"}
    point |= {"prefill_tensor_parallel": "1", "prefill_attention_dp": "8", "prefill_gpus_per_worker": "8"}
    scenario = scenario_of(point, {})
    assert (scenario.prefill_instances, scenario.instances, scenario.draft_tokens, scenario.gpus) == (2, 3, 2, 40)
    with pytest.raises(cascade.CascadeError, match=r"prefill_gpus_per_worker must be .* which is 8"):
        scenario_of({**point, "prefill_gpus_per_worker": "4"}, {})


def test_the_errors_that_results_quote_are_those_of_today_with_each_model_left_out(shipped):
    """If this fails, the step times have changed: run `make fit`."""
    groups = [group for points in shipped for group in points["by_model_and_hardware"]]
    for group, quoted in zip(groups, shipped_fit()["errors"], strict=True):
        for name in ("model", "hardware", "ttft_median_absolute_error", "tpot_median_signed_error"):
            assert group[name] == pytest.approx(quoted[name], abs=0.001)
    assert overheads_without(load_model("meta-llama/Llama-3.1-70B")) != fitted_overheads()
    assert overheads_without(load_model("Qwen/Qwen3-32B")) == fitted_overheads()


@pytest.mark.slow
def test_the_fit_finds_the_overheads_that_made_the_measurements():
    benchmarks, truth = Benchmarks(), Overheads(0.02, 1e-6, 8e-5, 0.3, 2e-5)
    is_used = (pl.col("hardware") == "b300") | ((pl.col("model") == "llama3-70b") & (pl.col("hardware") == "h100"))
    rows = benchmarks.table.with_row_index().filter(is_used)["index"]
    for name, times_s in zip(("ttft", "tpot"), benchmarks.simulated_s(truth, rows).T, strict=True):
        column = benchmarks.table[f"measured_{name}_s"].scatter(rows, times_s)
        benchmarks.table = benchmarks.table.with_columns(column)
    fitted = benchmarks.fit(is_used)
    assert fitted[2:] == pytest.approx(truth[2:], rel=0.15)  # the front end's two can stand in for each other
    errors = benchmarks.simulated_s(fitted, rows) / benchmarks.simulated_s(truth, rows) - 1
    assert abs(errors).mean() < 0.02


@pytest.mark.parametrize("name", ["rtx4090-llama3.1-8b", "rtxpro6000-qwen3-32b-tp2"])
def test_a_run_of_real_requests_is_within_its_targets(reference_data, name):
    (run,) = cascade.validate(reference_data / "measured" / name).summary
    assert run["rows"] == 300
    assert max(abs(run["ttft_mean_error"]), abs(run["ttft_p99_error"])) <= 0.03
    assert abs(run["tpot_mean_error"]) <= 0.02


@pytest.fixture
def bench(tmp_path, play):
    """What `vllm bench serve` would save of a server that takes 1.25 times as long as the simulator says."""

    def write(played=None, **changes):
        times = play(*ROWS, **SERVER, **AS_VALIDATED, **played or {}).requests.fill_null(0)
        run = {
            "request_rate": 4.0,
            "max_concurrency": None,
            "input_lens": [7, *times["input_tokens"]],
            "output_lens": [0, *times["output_tokens"]],
            "start_times": [5000, *(times["arrival_s"] + 5001)],
            "ttfts": [0, *(times["ttft_s"] * 1.25)],
            "itls": [[], *([1.25 * gap_s * (count - 1)] for gap_s, count in times["tpot_s", "output_tokens"].rows())],
            "errors": ["Timeout", *[""] * len(ROWS)],
        }
        (tmp_path / "bench.json").write_text(json.dumps(run | changes))
        return tmp_path / "bench.json"

    return write


def check_is_a_fifth_too_fast(validation):
    (run,) = validation.summary
    assert [value for name, value in run.items() if "absolute" in name] == pytest.approx([0.2] * 4)
    assert [run[f"{name}_error"] for name in ("ttft_mean", "ttft_p99", "tpot_mean")] == pytest.approx([-0.2] * 3)
    return " ".join(run["notes"])


def test_a_vllm_bench_file_is_replayed_at_its_start_times(bench):
    notes = check_is_a_fifth_too_fast(cascade.validate(bench(), **SERVER))
    assert "having failed or produced nothing: 1." in notes
    assert "assumed: tensor_parallel 1, weights bf16, kv_dtype bf16, chunk_size 2048" in notes


def test_a_vllm_bench_file_with_a_limit_on_clients_is_replayed_in_a_closed_loop(bench):
    path = bench({"concurrency": 2}, request_rate="inf", max_concurrency=2, start_times=None)
    check_is_a_fifth_too_fast(cascade.validate(path, **SERVER))


def test_arrivals_that_were_not_recorded_are_drawn_and_said_to_be(bench):
    validation = cascade.validate(bench(start_times=None, request_rate=0.01), **SERVER)
    assert validation.table["arrival_s"].max() > 30
    assert "arrivals are drawn at 0.01 a second" in repr(validation)


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({}, {}, "does not say what it ran on"),
        ({}, {"hardware": "h100"}, "Say which model"),
        ({"ttfts": None}, SERVER, "has no list of ttfts.*--save-detailed"),
        ({"itls": [[]]}, SERVER, "has 1 itls for 5 input_lens"),
        ({"ttfts": [0, 1, "soon", 1, 1]}, SERVER, "request 3: ttfts must be a number"),
        ({"errors": ["failed"] * 5}, SERVER, "succeeded"),
        ({}, {**SERVER, "max_model_len": 1000}, "exceed HBM or max_model_len"),
    ],
)
def test_a_faulty_recording_is_named(bench, changes, fields, message):
    with pytest.raises(cascade.CascadeError, match=message) as caught:
        cascade.validate(bench(**changes), **fields)
    assert "bench.json" in str(caught.value)


def test_a_folder_brings_its_own_times_by_layer_and_its_rows_need_no_order(tmp_path, play):
    folder = write_layer_tables(tmp_path / "<b>mine")
    CliRunner().invoke(app, ["profile", "import", str(folder), "--model", "llama3.1-8b", "--out", tmp_path / "p.json"])
    times = play(*ROWS, model="llama3.1-8b", hardware=tmp_path / "p.json", **AS_VALIDATED).requests
    times.reverse().select(
        timestamp=pl.col("arrival_s") * 1000,
        input_length="input_tokens",
        output_length="output_tokens",
        hash_ids=pl.int_ranges(
            pl.col("input_tokens") * 100, pl.col("input_tokens") * 100 + (pl.col("input_tokens") + 15) // 16
        ),
        measured_ttft_ms=pl.col("ttft_s") * 1250,
        measured_tpot_ms=pl.col("tpot_s") * 1250,
    ).write_ndjson(folder / "requests.jsonl")
    validation = cascade.validate(tmp_path / "<b>mine", model="llama3.1-8b")
    check_is_a_fifth_too_fast(validation)
    assert "&lt;b&gt;mine: 4 requests" in validation._repr_html_()


def test_a_point_is_its_clients_mean_and_columns_set_fields(tmp_path, play):
    fields = {"model": "llama3.1-8b", "hardware": "h200", "tensor_parallel": 2, "preset": "vllm", "concurrency": 3}
    means = play(*[(0, 700, 30)] * 6, **fields, chunk_size=256, kv_dtype="fp8").summary
    row = f"h200,llama3.1-8b,2,3,700,30,{1250 * means['ttft_mean_s']},{1250 * means['tpot_mean_s']},256,100,2"
    (path := tmp_path / "mine.csv").write_text(
        f"{POINTS_HEADER},chunk_size,shortest_percent,requests_per_client\n{row}"
    )
    assert "assumed: kv_dtype fp8, cudagraph_tokens 512" in check_is_a_fifth_too_fast(cascade.validate(path))

    command = ["validate", str(path), "--json", "--out", str(tmp_path / "out")]
    printed = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert printed == json.loads((tmp_path / "out" / "validation.json").read_text())["sources"]
    assert pl.read_parquet(tmp_path / "out" / "validation.parquet").equals(cascade.validate(path).table)
    assert b"Simulated TPOT (ms)" in (tmp_path / "out" / "validation.svg").read_bytes()


def test_inferencexs_columns_set_their_fields_as_pandas_saves_them():
    point = {"model": "moonshotai/Kimi-K2.5", "hardware": "b200", "tensor_parallel": 4, "concurrency": 8}
    point |= {"input_tokens": 100, "output_tokens": 10, "shortest_fraction": "1.0", "workers": "2", "kv_dtype": ""}
    scenario = scenario_of({**point, "chunk_tokens": "2048.0", "checkpoint": "nvidia/Kimi-K2.5-NVFP4"}, {})
    assert (scenario.model, scenario.kv_dtype, scenario.instances) == ("nvidia/Kimi-K2.5-NVFP4", "fp8", 2)
    assert (scenario.chunk_size, scenario.cudagraph_tokens, scenario.trace.input_tokens.min()) == (2048, 2048, 100)
    faults = {"speculation": "mtp", "checkpoint": "Qwen/Qwen3-8B", "gpus_per_worker": "8"}
    for (column, cell), message in zip(faults.items(), ("draft_tokens", "not a checkpoint", "which is 4"), strict=True):
        with pytest.raises(cascade.CascadeError, match=message):
            scenario_of({**point, column: cell}, {})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("h100,llama3-405b,1,4,100,10,5,5", "does not fit"),
        ("h1000,llama3-70b,4,4,100,10,5,5", "Did you mean 'h100'"),
        ("h100,llama3-70b,4,0,100,10,5,5", "a point must have 1 to"),
        ("h100,llama3-70b,4,4,100,10,5", "tpot_ms is missing"),
        ("h100,,4,4,100,10,5,5", "model is missing"),
        ("h100,llama3-70b,4,4,1.000,10,5,5", "input_tokens is '1.000', which is ambiguous"),
    ],
)
def test_a_faulty_point_is_named_by_its_line(tmp_path, row, message):
    (tmp_path / "mine.csv").write_text(f"{POINTS_HEADER}\n\n{row}\n")
    with pytest.raises(cascade.CascadeError, match=rf"mine\.csv, line 3: .*{message}"):
        cascade.validate(tmp_path / "mine.csv")
