"""What a column can mean, and the names that it usually has."""

import re
from functools import lru_cache

from cascade.errors import unknown_name

EXTRAS = ("extra_0", "extra_1", "extra_2", "extra_3")

# Names are compared without their case, spaces and punctuation, and without the unit that a time's name ends with.
# These are the roles that `trace_columns` can name. A format may have more, for its own use.
USUAL_NAMES = {
    "arrival": "arrival arrivals arrivaltime arrivedat timestamp timestamps createdtime createdat starttime "
    "starttimes startedat requesttime sendtime sentat submittime receivedat timestampstart",
    "input": "inputtokens inputlength inputlen inputlens inputtokencount numinputtokens inputsequencelength isl "
    "prompttokens promptlength promptlen numprompttokens usageprompttokens usageinputtokens tokensin "
    "contexttokens requesttokens prefilltokens numprefilltokens",
    "output": "outputtokens outputlength outputlen outputlens outputtokencount numoutputtokens "
    "outputsequencelength osl completiontokens usagecompletiontokens usageoutputtokens tokensout generatedtokens "
    "responsetokens responselength decodetokens numdecodetokens",
    "class": "class classname requestclass sloclass serviceclass",
    "tenant": "tenant tenantid tenantname customer customerid",
    "ttft_slo": "ttftslo slottft ttfttarget targetttft slo",
    "tpot_slo": "tpotslo slotpot tpottarget targettpot",
    "hash_ids": "hashids blockhashids blockhashes prefixhashes",
    "block_size": "blocksize",
    "hash_scope": "hashidscope",
    "prefix_id": "prefixid prefixgroup",
    "prefix_tokens": "prefixtokens prefixlength prefixlen",
    "cached_tokens": "cachedtokens prompttokensdetailscachedtokens inputtokensdetailscachedtokens cachedinputtokens "
    "cachedprompttokens inputcachedtokens prompttokenscached inputtokenscached numcachedtokens cachehittokens "
    "promptcachehittokens inputtokendetailscacheread",
    "cache_read": "cachereadinputtokens cachereadtokens",
    "cache_write": "cachecreationinputtokens cachewriteinputtokens cachecreationtokens cachewritetokens",
    "session": "session sessionid conversationid chatid",
    "subagent": "subagent subagentid",
    "delay": "delay thinktime",
    "delay_after": "toolwaitafter",
    "end": "endtime endedat finishedat completedat timestampend",
    "latency": "latency e2elatency requestlatency duration responsetime elapsed elapsedtime",
    "turn_id": "",
    "previous_turn_id": "",
    "wait_for": "",
    "model": "model modelname requestmodel",
    "status": "status statuscode httpstatus httpstatuscode responsecode responsestatus",
    "error": "error errortype errorcode errormessage",
    "success": "success succeeded",
    **dict.fromkeys(EXTRAS, ""),
}
# These count only where no usual name is there, and the reader says that it took them.
VAGUE_NAMES = {
    "arrival": "time ts t start created datetime date offset",
    "input": "input in prompt",
    "output": "output out completion",
}

# By the kind of their values. The other roles hold text.
COUNTS = (
    *("input", "output", "block_size", "prefix_tokens", "cached_tokens", "cache_read", "cache_write"),
    *("whole_input", "more_input", "more_output", "total", "turn"),
)
MOMENTS = ("arrival", "end", "sent")
SPANS = ("ttft_slo", "tpot_slo", "delay", "delay_after", "latency", "tool_wait", "target")
TIMES = (*MOMENTS, *SPANS)
OUTCOMES = ("status", "error", "success")
# Of several columns for one of these, the first that has a value counts.
RANKED = ("cached_tokens", "cache_read", "cache_write", "end", "latency", "model", *OUTCOMES)

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "µs", "μs", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nano", "nanos", "nanoseconds"), "ns"),
}
_CLOCK_WORDS = ("unix", "epoch", "utc")


def role_and_unit(name: str) -> tuple[str, str | None]:
    """What a key of `trace_columns` stands for."""
    stem, unit = stem_and_unit(name)
    for role, usual in USUAL_NAMES.items():
        known = [plain_name(role), *usual.split()]
        if (stem if role in TIMES else plain_name(name)) in known:
            return role, unit if role in TIMES else None
    raise unknown_name("key in trace_columns", name, USUAL_NAMES)


@lru_cache(maxsize=16384)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


@lru_cache(maxsize=16384)
def stem_and_unit(name: str) -> tuple[str, str | None]:
    """By words, since `timestamp_s` is in seconds and `timestamps` need not be."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if word and word not in _CLOCK_WORDS]
    if len(words) > 1 and words[-1] in _UNITS:
        return "".join(words[:-1]), _UNITS[words[-1]]
    return "".join(words), None
