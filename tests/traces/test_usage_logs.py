"""The logs of gateways and vendors' APIs: whole prompts, failed calls, several models, and no message text."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from log_samples import (
    EPOCH_S,
    SECRET,
    anthropic_usage,
    chat,
    guidellm_report,
    moment,
    observation,
    otlp,
    span,
    spend_log,
)

import cascade
from cascade import cache
from cascade.traces import text

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")

EXPECTED = ([0, 7], [1000, 1500], [20, 30], [0, 900])
CALLS = list(zip(*EXPECTED, strict=True))


def facts(trace):
    columns = (trace.arrival_s, trace.input_tokens, trace.output_tokens, trace.cached_tokens)
    return tuple(column.tolist() for column in columns)


def response(at, prompt, reply, cached):
    usage = {"input_tokens": prompt, "output_tokens": reply, "input_tokens_details": {"cached_tokens": cached}}
    return {"object": "response", "created_at": EPOCH_S + at, "status": "incomplete", "error": None, "usage": usage}


def message(at, prompt, reply, cached):
    return {"timestamp": moment(at), "usage": anthropic_usage(4, prompt - cached - 4, cached, reply)}


def gen_ai(at, prompt, reply, cached, names=("input_tokens", "output_tokens", "cache_read.input_tokens")):
    return {f"usage.{name}": count for name, count in zip(names, (prompt, reply, cached), strict=True)}


def buckets(at, prompt, reply, cached):
    fresh = {"input": prompt - cached - 50, "cache_creation_input_tokens": 50, "cache_read_input_tokens": cached}
    return observation(at, {**fresh, "output": reply - 5, "output_reasoning_tokens": 5, "total": prompt + reply})


def prefixed(counts):
    return {f"gen_ai.{name}": count for name, count in counts.items()}


SHAPES = {
    "chat": chat,
    "responses": response,
    "batch output": lambda *call: {"id": "b", "response": {"status_code": 200, "body": chat(*call)}, "error": None},
    "in an envelope": lambda *call: {"ts": moment(call[0]), "user": {"status": "expired"}, "x": chat(0, *call[1:])},
    "as text": lambda *call: {"level": "info", "response": json.dumps(chat(*call))},
    "anthropic": message,
    "anthropic, nested": lambda *call: {"time": moment(call[0]), "result": {"message": message(*call)}},
    "anthropic, flat": lambda *call: {"timestamp": moment(call[0]), **message(*call)["usage"]},
    "both vendors": lambda *call: (chat if call[0] else message)(*call) | {"timestamp": moment(call[0])},
    "prompt_tokens beside cache reads": lambda at, prompt, reply, cached: {
        "timestamp": moment(at),
        "usage": {"prompt_tokens": prompt, "completion_tokens": reply, "cache_read_input_tokens": cached},
    },
    "langfuse": buckets,
    "langfuse, overlapping": lambda at, prompt, reply, cached: observation(
        at, {"input": prompt, "input_cached_tokens": cached, "output": reply, "total": prompt + reply}
    ),
    "litellm": lambda *call: spend_log(*call[:3], metadata=json.dumps({"usage_object": chat(*call)["usage"]})),
    "envoy": lambda *call: {"start_time": moment(call[0]), "response_code": 200, **prefixed(gen_ai(*call))},
    "a span": lambda *call: {"start_time": moment(call[0]), "attributes": prefixed(gen_ai(*call))},
}


def as_table(records):
    cells = [
        {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in each.items()}
        for each in records
    ]
    return pd.DataFrame(cells).to_csv(index=False)


CONTAINERS = {
    "JSON Lines": lambda records: records,
    "a list": lambda records: json.dumps(records, indent=1),
    "pages": lambda records: [{"meta": {"page": at}, "data": [each]} for at, each in enumerate(records)],
    "objects in a row": lambda records: "".join(json.dumps(each, indent=1) for each in records),
    "JSON in a table": as_table,
    "dicts in a table": lambda records: pd.DataFrame(records).to_csv(index=False),
    "a flattened table": lambda records: pd.json_normalize(records).to_csv(index=False),
    "one flattened with underscores": lambda records: pd.json_normalize(records, sep="_").to_csv(index=False),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_usage_record_gives_the_same_requests_however_it_is_nested_or_saved(read, shape):
    records = [SHAPES[shape](*call) for call in CALLS]
    found = {name: facts(read(save(records))) for name, save in CONTAINERS.items()}
    found |= {frame.__module__: facts(cascade.load_trace(frame(records))) for frame in (pd.DataFrame, pl.DataFrame)}
    assert found == dict.fromkeys(found, EXPECTED)


@pytest.mark.parametrize("names", [("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens")])
def test_of_spans_only_the_innermost_calls_to_a_model_count(read, names):
    first, second = (gen_ai(*call, names=(*names, "cache_read_input_tokens")) for call in CALLS)
    spans = [
        span("agent", 0, {"operation.name": "invoke_agent", "conversation.id": "c", **gen_ai(0, 2500, 50, 900)}),
        span("framework", 0, first, "agent"),
        span("client", 0, {"operation.name": "chat", **first}, "framework"),
        span("tool", 3, {"operation.name": "execute_tool"}, "agent"),
        span("failed", 5, {"operation.name": "chat", **first}, "agent", status=2),
        span("plain", 7, second, "agent"),
    ]
    for trace in (read([otlp(*spans)]), read([otlp(each) for each in spans]), read(spans)):
        assert (facts(trace), trace.latency_s.tolist()) == (EXPECTED, [2, 2])
        assert (trace.skipped, trace.summary["sessions"]) == (1, 1)


def test_spans_whose_input_is_less_than_their_cache_reads_leave_the_cache_out(read):
    trace = read([otlp(span("a", 0, gen_ai(0, 1000, 20, 0)), span("b", 7, gen_ai(7, 600, 30, 900)))])
    assert facts(trace) == EXPECTED


def test_a_streamed_reply_counts_once(read):
    chunks = [chat(*call, id=str(call), object="chat.completion.chunk") for call in CALLS]
    openai = [
        each
        for last in chunks
        for each in (last | {"usage": None}, last | {"usage": {**last["usage"], "completion_tokens": 1}}, last)
    ]
    anthropic = []
    for at, prompt, reply, cached in CALLS:
        start = {"type": "message_start", "timestamp": moment(at), "message": message(at, prompt, 1, cached)}
        anthropic += [start, {"type": "ping"}, {"type": "message_delta", "usage": {"output_tokens": reply}}]
    assert [(facts(trace), trace.skipped) for trace in (read(openai), read(anthropic))] == [(EXPECTED, 0)] * 2


def test_responses_that_name_the_one_before_form_a_session(read):
    rows = [
        response(*call) | {"id": name, "previous_response_id": up}
        for call, name, up in zip(CALLS, "ab", [None, "a"], strict=True)
    ]
    assert read(rows).waits.tolist() == [[0, 1]]


def test_langfuse_keeps_each_generation_once_and_counts_those_that_failed(read):
    good = [buckets(*call) for call in CALLS]
    others = [
        observation(1, {"input": 5, "output": 5}, "SPAN"),
        observation(2, {"input": 5, "output": 5}, level="ERROR"),
    ]
    trace = read([*good, *others, good[0]])
    assert (facts(trace), trace.skipped, trace.latency_s.tolist()) == (EXPECTED, 1, [1, 1])


def test_litellms_own_cache_hits_reached_no_model(read):
    rows = [spend_log(0, 9, 1), spend_log(1, 9, 1, cache_hit="True"), spend_log(2, 9, 1, status="failure")]
    trace = read([row | {"session_id": row["request_id"]} for row in [*rows, spend_log(5, 9, 1, cache_hit="None")]])
    assert (trace.arrival_s.tolist(), trace.skipped, trace.summary["sessions"]) == ([0, 5], 2, 0)


def test_guidellm_gives_its_successful_requests_and_warns_if_they_are_a_sample(read):
    trace = read([guidellm_report(2)])
    assert (trace.output_tokens.tolist(), trace.latency_s.tolist(), trace.skipped) == ([5, 6], [1.5, 1.5], 2)
    with pytest.warns(cascade.CascadeWarning, match="only a sample of its requests, without 48 others"):
        read([guidellm_report(50)])


def test_blis_adds_the_prefix_or_else_believes_the_server(read):
    header = "prefix_group,prefix_length,input_tokens,output_tokens,server_input_tokens,arrival_time_us,send_time_us"
    rows = ["g,64,100,1,170,0,0,0", "g,64,500,1,0,10,1000000,250000", ",64,100,1,120,2000000,0,0"]
    trace = read("\n".join([f"{header},slo_target_us", *rows]))
    assert (trace.input_tokens.tolist(), trace.arrival_s.tolist()) == ([164, 564, 120], [0, 1, 2])
    np.testing.assert_equal([trace.ideal_hit_rate, *trace.ttft_slo_s], [64 / 848, np.nan, 0.25, np.nan])


@pytest.mark.parametrize(
    "failure",
    [
        {"status": 429, "prompt_tokens": None, "completion_tokens": None},
        {"status": "500", "prompt_tokens": -1, "completion_tokens": "?", "timestamp": "never"},
        {"status_code": 499, "prompt_tokens": 9, "completion_tokens": 3},
        {"error": {"message": SECRET}, "prompt_tokens": 9, "completion_tokens": 3},
        {"success": False, "completion_tokens": 3},
        {"prompt_tokens": 9, "completion_tokens": "N/A"},
        {},
    ],
)
def test_a_failed_call_is_skipped_and_counted_even_at_the_start(read, monkeypatch, failure):
    monkeypatch.setattr(text, "_PIECE_BYTES", 50)
    good = [{"timestamp": moment(at), "prompt_tokens": 9, "completion_tokens": 1, "error": ""} for at in (5, 8)]
    rows = [{"timestamp": moment(0)} | failure, *good, failure | {"note": 1}]
    with pytest.warns(cascade.CascadeWarning, match="skipped 2 of 4 .* line 1"):
        assert read(rows).arrival_s.tolist() == [0, 3]


def test_a_repeated_header_or_a_total_is_skipped_but_another_header_is_refused(read):
    header = "arrival_s,input_tokens,output_tokens"
    trace = read(f'{header}\n0,5,1\n\ufeff{header}\n1,6,1\n"arrival_s","input_tokens","output_tokens"\n2,7,1')
    assert (trace.input_tokens.tolist(), trace.skipped) == ([5, 6, 7], 2)
    assert len(read(f"id,{header}\na,0,5,1\nb,1,6,1\nTotal,1,11,2")) == 2
    with pytest.raises(cascade.CascadeError, match="line 3: another header"):
        read(f"{header}\n0,5,1\narrival_s,output_tokens,input_tokens\n1,1,6")


def test_a_log_of_several_models_asks_which(saved):
    path = saved([chat(at, 10 + at, 1, model=model) for at, model in enumerate(["big-1", "small", "big-1", "big-2"])])
    with pytest.raises(
        cascade.CascadeError, match=r"3 models: 'big-1' \(2\).*--trace-model 'big-1'.*--trace-model all"
    ):
        cascade.load_trace(path)
    with pytest.raises(cascade.CascadeError, match="no request for the model 'tiny', only for 'big-1'"):
        cascade.load_trace(path, model="tiny")
    kept = {model: cascade.load_trace(path, model=model) for model in ("small", "BIG*", "all")}
    assert [trace.input_tokens.tolist() for trace in kept.values()] == [[11], [10, 12, 13], [10, 11, 12, 13]]
    assert [trace.skipped for trace in kept.values()] == [0, 0, 0]
    assert cascade.Scenario.from_yaml(cascade.Scenario(trace=kept["small"]).to_yaml()).trace_model == "small"
    assert cascade.load_trace(path, columns={"class": "model"}).class_names == ("big-1", "big-2", "small")


def test_extra_columns_are_numbers_for_hooks(read):
    rows = [chat(1, 9, 1, priority=2.5, meta={"paid": True}), chat(0, 7, 1)]
    trace = read(rows, columns={"extra_0": "priority", "extra_2": "meta.paid", "extra_3": "usage.prompt_tokens"})
    np.testing.assert_equal(trace.extra, [[np.nan, np.nan, np.nan, 7], [2.5, np.nan, 1, 9]])


@pytest.mark.parametrize(
    "content",
    [
        [{"prompt": SECRET, "completion": SECRET}],
        [{"prompt": "merger", "completion": 4}],
        [{"input_tokens": SECRET, "output_tokens": 4}],
        json.dumps(chat(0, 9, 1)) + "\n" + json.dumps({"content": SECRET})[:-4],
        json.dumps([{"input_tokens": 1}, SECRET]),
    ],
)
def test_no_error_quotes_a_message(read, content):
    with pytest.raises(cascade.CascadeError) as refusal:
        read(content)
    assert "merger" not in str(refusal.value)


def test_no_message_reaches_a_trace_or_the_cache(read, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    trace = read([*(buckets(*call) for call in CALLS), observation(3, {}, level="ERROR", status_message=SECRET)])
    stored = [path for path in cache.TraceCache().sizes() if path.read_bytes().startswith(b"PAR1")]
    kept = [vars(trace), pl.read_parquet(stored[0]).to_dicts(), pl.read_parquet_metadata(stored[0])]
    assert "merger" not in repr(kept)


def test_the_reference_logs_give_their_answers(reference_data):
    folder = reference_data / "traces" / "logs"
    for name, answers in json.loads((folder / "answers.json").read_text()).items():
        summary = cascade.load_trace(folder / name).summary
        assert summary["duration_s"] >= answers.pop("duration_s_at_least", 0)
        assert {key: summary[key] for key in answers} == pytest.approx(answers, abs=1e-5), name


def test_a_session_id_is_found_under_a_loggers_own_envelope(read):
    usage = {"prompt_tokens": 100, "completion_tokens": 5}
    rows = [{"created": 1772442000 + at, "meta": {"session_id": name}, "usage": usage} for at, name in enumerate("aba")]
    assert read(rows).summary["sessions"] == 2
