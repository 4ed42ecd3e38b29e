"""Any bytes give a trace or a clear error; and past a limit comes a refusal."""

import copy
import gzip
import json
import warnings

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_samples import (
    anthropic_usage,
    chat,
    claude_line,
    guidellm_report,
    observation,
    otlp,
    span,
    spend_log,
    tracelab_round,
    waiting,
    weka_session,
    weka_subagent,
    weka_turn,
)
from test_trace_spellings import CLEAN, SPELLINGS, zstd

import cascade
from cascade import storage
from cascade.backends import experiment
from cascade.traces import limits, text

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)

TURN = {"chat_id": 1, "parent_chat_id": 1, "timestamp": 0.5, "input_length": 32, "output_length": 4, "hash_ids": [1, 2]}
SAMPLES = [
    *(content for content in SPELLINGS.values() if not isinstance(content, list)),
    f"{json.dumps(TURN)}\n" * 2,
    'arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size,session_id\n0,32,17,"[1, 2, 3]",16,0',
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-12 00:00:00+00:00,9,5\n2024-05-12 00:00:00.0090000,80,7",
    '{"input_lens": [9, 8], "output_lens": [5, 7], "start_times": [1.5, 2], "errors": ["", ""]}',
]
KEYS = (
    *("timestamp", "arrival_s", "chat_id", "parent_chat_id", "session_id", "delay_ms", "hash_ids", "block_size"),
    *("class", "tenant", "ttft_slo_s", "prefix_id", "prefix_tokens", "input_tokens"),
    *("cached_tokens", "cache_read_input_tokens", "status", "model", "end_time", "latency_ms", "subagent"),
)
SMALL = st.integers(0, 3)
ODD = st.sampled_from([None, -1, 2**64, 1e308, "", "1,5", "2024-05-12", "1/2/2024", True, [], [1], [[1]], {"a": 1}])
VALUES = st.one_of(SMALL, SMALL, ODD, st.floats(), st.text(max_size=3))


def check_is_a_trace_or_a_clear_error(source, name):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", cascade.CascadeWarning)
        try:
            trace = cascade.load_trace(source)
        except cascade.CascadeError as error:
            message = str(error)
        else:
            message = trace.name
            assert trace.arrival_s[0] == 0 <= np.diff(trace.arrival_s, prepend=0).min()
            assert min(trace.input_tokens.min(), trace.output_tokens.min()) >= 1
            assert (trace.prefixes.tokens_through(trace.prefixes.prompt_run) <= trace.input_tokens).all()
            json.dumps(trace.sample(0.5).summary, allow_nan=False)
    assert message.startswith(name)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "trace"

    def write_and_check(content):
        path.write_bytes(content)
        check_is_a_trace_or_a_clear_error(path, str(path))

    return write_and_check


@SEEDED
@given(st.sampled_from([b"", b"{", b"[{", b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xff\xfe"]), st.binary())
def test_any_bytes(check, start, rest):
    check(start + rest)


@settings(SEEDED, max_examples=250)
@given(
    st.sampled_from(SAMPLES),
    st.floats(0, 1),
    st.integers(0, 3),
    st.binary(max_size=3) | st.text('",;\n.-{[9', max_size=3),
)
def test_a_damaged_file(check, sample, where, lost, damage):
    sample, damage = (part if isinstance(part, bytes) else part.encode() for part in (sample, damage))
    at = int(where * len(sample))
    check(sample[:at] + damage + sample[at + lost :])


@SEEDED
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4), min_size=1, max_size=3))
def test_any_values_under_known_keys(check, rows):
    check("\n".join(json.dumps({"input_length": 2, "output_length": 1} | row) for row in rows).encode())


LOGS = [
    [weka_session(weka_turn(0, 2), weka_subagent(3, weka_turn(0, 1)), weka_turn(9, 3))] * 2,
    [claude_line("a", None, 0), claude_line("b", "a", 2, anthropic_usage(1, 2, 3, 4), "m")],
    [otlp(span("a", 0, {"usage.input_tokens": 9, "usage.output_tokens": 1, "conversation.id": "c"}))],
    [chat(0, 9, 1, id="a", session_id="s"), chat(5, 20, 1, 9, id="b", previous_response_id="a", object="response")],
    [{"type": "message_start", "timestamp": 0, "usage": anthropic_usage(1, 2, 3, 4)}] * 2,
    [observation(0, {"input": 5, "input_cached_tokens": 3, "output": 1, "total": 9})],
    [spend_log(0, 9, 1, session_id="s"), spend_log(1, 9, 1, session_id="s")],
    [waiting("x", "a", 1, timestamp=0), waiting("y", "a", 1, wait_for=["x"], delay=1, tool_wait_ms=1)],
    [waiting("x", "a", 2, timestamp=0, hash_ids=[1]), waiting("y", "a", 1, delay=1, context_mode=None)],
    [tracelab_round(9, 0, ("user_message", 0), ("text", 1)), tracelab_round(20, 9, ("tool_result", 4))],
    [guidellm_report(2)],
    [{"arrival_time_ns": 0, "sub_requests": [{"input_toks": 1, "output_toks": 1, "input_tok_ids": [1]}] * 2}],
]


def places_in(value):
    """Every holder and key, at any depth."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@settings(SEEDED, max_examples=300)
@given(st.sampled_from(LOGS), st.data())
def test_any_value_anywhere_in_a_log(check, log, data):
    log = json.loads(json.dumps(log))
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.sampled_from(places_in(log)))
        holder[key] = copy.deepcopy(data.draw(VALUES))
    check("\n".join(map(json.dumps, log)).encode())


def test_a_column_of_any_type(check):
    types = [pl.Null, pl.Boolean, pl.UInt64, pl.Float32, pl.Date, pl.Time, pl.Duration, pl.Binary, pl.Decimal(5, 1)]
    columns = [pl.Series([1, 2]).cast(dtype, strict=False) for dtype in types]
    columns += [
        pl.Series([[1.5], None]),
        pl.Series([["a"], []]),
        pl.Series([{"a": 1}] * 2),
        pl.Series([b"\xff" * 8] * 2),
    ]
    base = pl.DataFrame(
        {"input_length": 2, "output_length": 1, "session_id": [1, 1], "prefix_id": 1, "prefix_tokens": 1}
    )
    for key in KEYS:
        for column in columns:
            check_is_a_trace_or_a_clear_error(base.with_columns(column.alias(key)), "DataFrame")


@pytest.mark.parametrize(
    ("limit", "value", "content", "message"),
    [
        ("MAX_ROWS", 9, CLEAN + "\n" * 9, "more than 9 lines"),
        ("MAX_ROWS", 2, SPELLINGS["Parquet"], "more than 2 rows"),
        ("MAX_COLUMNS", 3, CLEAN, "more than 3 columns"),
        ("MAX_DOCUMENT_CHARACTERS", 99, SPELLINGS["JSON list"], "Save it as JSON Lines"),
        ("MAX_UNPACKED_BYTES", 50, SPELLINGS["gzip"], "GB of text, which is the limit"),
        ("FREE_UNPACKED_BYTES", 0, zstd.compress(CLEAN.encode() + b" " * 10**6), "more than 500 times its size"),
        ("MAX_BLOCK_IDS", 3, [TURN, TURN], "more than 3 block ids"),
        ("MAX_CLASSES", 1, CLEAN, "has 2 classes, and the limit is 1"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_each_limit_refuses(read, monkeypatch, limit, value, content, message):
    read(content)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(cascade.CascadeError, match=message):
        read(content)


def test_the_real_limits_refuse(read):
    with pytest.raises(cascade.CascadeError, match="line 5: longer than the limit of 16,000,000"):
        read(gzip.compress(CLEAN.encode() + b"9" * 30_000_000, compresslevel=1))
    with pytest.raises(cascade.CascadeError, match=r"line 1: .*nested more than 201 deep"):
        read('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(cascade.CascadeError, match="line 2: input_tokens must be a whole number from 0 to 100,000,000"):
        read(CLEAN.replace("1200", "100000001"))
    with pytest.raises(cascade.CascadeError, match="instances: should be less than or equal to 10000"):
        cascade.Scenario(instances=10_001)


@pytest.mark.parametrize("characters", [301, 330, 10_000])
def test_a_line_past_the_limit_is_refused_wherever_it_ends(read, monkeypatch, characters):
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 300)
    monkeypatch.setattr(text, "_PIECE_BYTES", 100)
    assert len(read(CLEAN + "3,1,1,".ljust(299, "a") + "\n4,1,1,b")) == 5
    with pytest.raises(cascade.CascadeError, match="line 5: longer than the limit of 300 "):
        read(CLEAN + "3,1,1,".ljust(characters, "a") + "\n4,1,1,b")


def test_nesting_up_to_the_limit_is_read_by_both_parsers():
    deepest = "[" * storage.MAX_NESTING + "{}" + "]" * storage.MAX_NESTING
    for value in ("", r'"\ud83d[["'):
        assert storage.parse_json(deepest.replace("{}", value)) == json.loads(deepest.replace("{}", value))
    with pytest.raises(json.JSONDecodeError, match="nested"):
        storage.parse_json(deepest)


def test_a_run_that_cannot_fit_in_memory_is_refused(play, monkeypatch):
    monkeypatch.setattr(experiment, "_RUN_BYTES_A_REQUEST", 10**15)
    with pytest.raises(cascade.CascadeError, match=r"needs over .* Cut a window"):
        play((0, 1, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trace: !!python/object/apply:os.mkdir ['{made}']", "could not determine a constructor"),
        ("trace: " + "[" * 5000, "nested more than"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "over 1,000,000 values",
        ),
        ("seed: 2024-13-45", "month must be"),
    ],
    ids=["code", "nesting", "aliases", "date"],
)
def test_settings_run_no_code_and_cannot_exhaust_the_reader(saved, tmp_path, content, message):
    path = saved(content.replace("{made}", str(tmp_path / "made")), "settings.yaml")
    with pytest.raises(cascade.CascadeError, match=message):
        cascade.Scenario.load_file(path)
    with pytest.raises(cascade.CascadeError, match="not valid JSON"):
        cascade.simulate(cascade.Scenario(hardware=path))
    assert not (tmp_path / "made").exists()
