"""The parts of calibration and replay that need no vLLM. `tests/live/` has the rest."""

import itertools
import json
import os
import re
import socket
from pathlib import Path

import pytest

import cascade
from cascade import CascadeError, CascadeWarning, live
from cascade.backends.experiment import prepare
from cascade.live.calibration import Measured, fit_steps
from cascade.live.client import Answer, base_url, prompt_of
from cascade.live.replaying import Recording, measured_result
from cascade.profiles.server import Engine

FORMATS = Path(__file__).parents[1] / "formats/v1"


def shared_tokens(first, second):
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def test_prompts_share_what_the_trace_says_and_no_more(tmp_path):
    hashes = [[1, 2, 3], [1, 2, 4], [1, 5], [6, 2, 3], [1, 2, 3]]
    lengths = [1536, 1536, 700, 1536, 1400]
    rows = (
        {"timestamp": at, "input_length": tokens, "output_length": 1, "hash_ids": ids}
        for at, (tokens, ids) in enumerate(zip(lengths, hashes, strict=True))
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for scale in (1, 0.25):
        trace = prepare(cascade.Scenario(trace=path, trace_block_size=512, length_scale=scale)).trace
        prompts = [prompt_of(trace, index, salt=7) for index in range(5)]
        assert list(map(len, prompts)) == [tokens * scale for tokens in lengths]
        assert [shared_tokens(prompts[0], other) / scale for other in prompts[1:]] == [1024, 512, 0, 1024]
    assert shared_tokens(prompts[0], prompt_of(trace, 0, salt=8)) == 0


def test_prompts_of_a_stand_in_have_its_ideal_hit_rate():
    trace = prepare(cascade.Scenario(trace="tool-agent", duration_s=4)).trace
    prompts, block = [prompt_of(trace, index, salt=0) for index in range(len(trace))], trace.block_size
    reused = sum(
        max((shared_tokens(prompt, earlier) // block * block for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    )
    assert reused / sum(map(len, prompts)) == pytest.approx(trace.ideal_hit_rate)
    assert reused > 0


def test_the_fit_recovers_a_known_engine():
    def prefill_s(tokens):
        return 0.004 + -(-tokens // 256) * 0.01 + tokens * 1e-4 + tokens**2 / 2 * 3e-9

    def decode_s(sequences, tokens):
        return 0.01 + sequences * (1e-4 + 2e-5 + tokens * 5e-8)

    probes = [Measured("prefill", 1, tokens, prefill_s(tokens)) for tokens in (1, 4, 16, 64, 256, 512, 2048, 8192)]
    probes += [Measured("decode", *shape, decode_s(*shape)) for shape in itertools.product((1, 16, 64), (30, 4000))]
    fit = fit_steps(
        Engine(chunk_size=256, max_batch_size=64, block_size=16, max_model_len=9000, hbm_kv_tokens=10**6), probes
    )
    assert fit.overhead_s == pytest.approx(0.004)
    assert fit.steps.by_tokens_s == pytest.approx([0.01 + tokens * 1e-4 for tokens in fit.steps.tokens])
    assert (fit.steps.prefill_pair_s, fit.steps.decode_sequence_s, fit.steps.decode_context_s) == pytest.approx(
        (3e-9, 2e-5, 5e-8)
    )


def test_failures_are_violations_and_what_was_not_seen_is_none(table_trace, tmp_path):
    trace = table_trace(*((second, 100, 3, "chat") for second in range(6)))
    experiment = prepare(cascade.Scenario(trace=trace, slo={"chat": {"ttft_s": 1, "tpot_s": 0.1}}))
    answers = [
        Answer(10, 10.6, [10.5, 10.6], [1, 3], 64, 200),
        Answer(11, 13.1, [13, 13.1], [1, 3], 0, 200),
        Answer(12, 13.1, [12.1, 13.1], [1, 3], 0, 200),
        Answer(13, 13.2, [13.1], [1], None, 200, "the stream ended early"),
        Answer(14, 14.1, error="Connection refused"),
        Answer(15, 15.1, status=400, error="HTTP 400: too long"),
    ]
    result = measured_result(experiment, Recording("fcfs", {"model": "<b>"}, "replay1", 10, answers, 0), None)
    assert result.requests["cause"].to_list() == [None, "unattributed", "tpot", "failed", "failed", "rejected"]
    assert result.requests["ttft_s"].to_list() == pytest.approx([0.5, 2, 0.1, 0.1, None, None])
    summary, simulated = result.summary, cascade.simulate(experiment.scenario)
    assert (summary["policy"], summary["completed"], summary["rejected"]) == ("fcfs", 3, 1)
    assert (summary["violation_rate"], summary["goodput_tokens_per_s"]) == pytest.approx((5 / 6, 3 / 5))
    assert (summary["prefix_hit_rate"], summary["dram_hit_rate"], summary["preemptions"]) == (64 / 600, None, None)
    assert summary.keys() == simulated.summary.keys()
    assert simulated.requests.schema.items() <= result.requests.schema.items()
    result.save(tmp_path / "saved")
    assert cascade.Result.load(tmp_path / "saved").summary == summary
    assert "&lt;b&gt;, measured on a running vLLM" in cascade.Comparison([result, simulated])._repr_html_()


def test_the_decision_log_is_read_for_the_try_that_was_answered(table_trace, saved):
    """The server got to a first token on every try, but the clients had given up on all but one."""
    row = json.loads((FORMATS / "decisions.jsonl").read_text().splitlines()[0]) | {"restore_s": 0, "preempt_s": 0}
    tries = {"0-0": 16, "0-1": 64, "1-0": 32}
    log = [
        row | {"request_id": f"cmpl-replay1-{name}-0", "event": event, "hbm_tokens": tokens, "prefill_s": tokens / 100}
        for name, tokens in tries.items()
        for event in ("admit", "first_token")
    ]
    experiment = prepare(cascade.Scenario(trace=table_trace((0, 100, 1), (1, 100, 1))))
    answers = [Answer(10, 13, [13], [1], retries=1), Answer(11, 12, timed_out=True)]
    requests = measured_result(experiment, Recording("fcfs", {}, "replay1", 10, answers, 0), saved(log)).requests
    assert requests["hbm_tokens"].to_list() == [64, None]
    assert requests["queue_s"][0] == pytest.approx(3 - 0.64)


@pytest.mark.parametrize("typed", ["127.0.0.1:8000", "http://127.0.0.1:8000/", "http://127.0.0.1:8000/v1"])
def test_an_address_as_people_type_it(typed):
    assert base_url(typed) == "http://127.0.0.1:8000"


@pytest.mark.parametrize("typed", ["", "ftp://127.0.0.1", "127.0.0.1:port", "http://me:secret@127.0.0.1"])
def test_what_is_no_address(typed):
    with pytest.raises(CascadeError, match="looks like"):
        base_url(typed)


def test_a_server_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(CascadeError, match=r"Connection refused\. Is the server running"):
            live.calibrate(f"127.0.0.1:{unused.getsockname()[1]}")


def test_version_1_of_the_decision_log_opens():
    decisions = live.load_decisions(FORMATS / "decisions.jsonl")
    assert decisions["event"].to_list() == ["restore", "arrive", "admit", "restore", "arrive", "preempt", "admit"]
    assert decisions.select("request_id", "class", "input_tokens", "tier").row(1) == ("victim", "default", 3000, 1)


def test_a_row_cut_short_by_a_crash_is_counted_and_the_rest_kept(tmp_path):
    first, second, *_ = (FORMATS / "decisions.jsonl").read_text().splitlines()
    (path := tmp_path / "log.jsonl").write_text(f"{first}\n{second[:90]}\n{second}\n{first[:5]}")
    with pytest.warns(CascadeWarning, match="left out 2 unfinished rows, the first on line 2"):
        assert len(live.load_decisions(path)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b", "line 1: not a row"),
        ('{"a": 1}', "no format_version"),
        ('{"format_version": 1}', "it has no budget_left_s"),
    ],
)
def test_what_is_no_decision_log(tmp_path, text, message):
    (path := tmp_path / "log.jsonl").write_text(text)
    with pytest.raises(CascadeError, match=re.escape(message)):
        live.load_decisions(path)


def test_version_1_of_a_measured_result_opens():
    result = cascade.Result.load(FORMATS / "measured")
    assert (len(result.requests), result.scenario.length_scale, result.summary["policy"]) == (206, 1 / 16, "cascade")
    assert "measured on a running vLLM" in repr(result)
    with pytest.raises(CascadeError, match="Read the server's decision log"):
        result.explain(0)
