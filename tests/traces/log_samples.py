"""Small logs of each kind, with invented values, built in the shapes that their writers give them."""

from datetime import UTC, datetime, timedelta

EPOCH_S = 1_750_000_000
SECRET = "the merger closes on Friday"


def moment(seconds):
    return (datetime.fromtimestamp(EPOCH_S, UTC) + timedelta(seconds=seconds)).isoformat()


def chat(at, prompt, reply, cached=0, **others):
    usage = {"prompt_tokens": prompt, "completion_tokens": reply, "prompt_tokens_details": {"cached_tokens": cached}}
    choices = [{"message": {"content": SECRET}}]
    return {"choices": choices, "created": EPOCH_S + at, "model": "m", "usage": usage, **others}


def anthropic_usage(fresh, written, read, reply):
    counts = {"cache_creation_input_tokens": written, "cache_read_input_tokens": read}
    return {"input_tokens": fresh, "output_tokens": reply, **counts}


def weka_turn(t, blocks, api_time=2, think_time=0, out=10, first_id=1):
    ids = list(range(first_id, first_id + blocks))
    times = {"t": t, "api_time": api_time, "think_time": think_time}
    return {**times, "type": "s", "model": "m", "in": 64 * blocks + 5, "out": out, "hash_ids": ids}


def weka_subagent(t, *turns):
    return {"t": t, "type": "subagent", "agent_id": "agent_001", "requests": list(turns)}


def weka_session(*requests, scope="local"):
    return {"id": "s", "models": ["m"], "block_size": 64, "hash_id_scope": scope, "requests": list(requests)}


def claude_line(uuid, parent, at, usage=None, message_id=None, **others):
    message = {"content": SECRET} | ({"id": message_id, "model": "m", "usage": usage} if usage else {})
    line = {"type": "assistant" if usage else "user", "uuid": uuid, "parentUuid": parent, "sessionId": "s"}
    return {**line, "isSidechain": False, "timestamp": moment(at), "message": message, **others}


def span(name, at, attributes, parent=None, status=0):
    def typed(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    times = {"startTimeUnixNano": f"{EPOCH_S + at}000000000", "endTimeUnixNano": f"{EPOCH_S + at + 2}000000000"}
    pairs = [{"key": f"gen_ai.{key}", "value": typed(value)} for key, value in attributes.items()]
    ids = {"traceId": "t", "spanId": name, "parentSpanId": parent}
    return {**ids, **times, "attributes": pairs, "status": {"code": status}}


def otlp(*spans):
    return {"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"spans": list(spans)}]}]}


def observation(at, usage, kind="GENERATION", **others):
    times = {"start_time": moment(at), "end_time": moment(at + 1), "created_at": moment(99)}
    return {"id": f"o{at}", "type": kind, **times, "input": SECRET, "output": SECRET, "usage_details": usage, **others}


def spend_log(at, prompt, reply, **others):
    counts = {"prompt_tokens": prompt, "completion_tokens": reply}
    times = {"startTime": moment(at), "endTime": moment(at + 3)}
    return {"request_id": f"r{at}", "call_type": "acompletion", **counts, **times, "cache_hit": "False", **others}


def waiting(name, session, blocks, **others):
    lengths = {"input_length": 1000 * blocks, "output_length": 40}
    return {"request_id": name, "session_id": session, **lengths, **others}


def tracelab_round(prompt, cached, *events):
    timing = [{"event_type": kind, "timestamp": moment(at)} for kind, at in events]
    counts = {"input_tokens_total": prompt, "prefix_tokens": cached, "output_tokens": 7}
    return {"session_id": "s", "model": f"m{prompt}", **counts, "timing_events": timing}


def guidellm_report(total):
    def stats(at, reply):
        times = {"request_start_time": EPOCH_S + at, "request_end_time": EPOCH_S + at + 1.5}
        return {"prompt_tokens": 100, "output_tokens": reply, "output": SECRET, **times}

    requests = {"successful": [stats(0, 5), stats(4, 6)], "incomplete": [stats(5, 2)], "errored": [stats(1, None)]}
    return {"benchmarks": [{"metrics": {"request_totals": {"successful": total}}, "requests": requests}]}
