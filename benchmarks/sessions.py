"""Engine time of a trace played as sessions, against the same requests played open."""

import dataclasses
import warnings

from measuring import report
from scaling import microseconds_a_request

import cascade
from cascade.traces.sessions import conversations_by_prefix

SLO = {"default": {"ttft_s": 1000, "tpot_s": 1}}  # so loose that no session is lost, which would save its turns


def main() -> None:
    warnings.simplefilter("ignore", cascade.CascadeWarning)
    chat = cascade.load_trace("mixed")
    chat = dataclasses.replace(chat, conversation=conversations_by_prefix(chat.prefixes))
    agents = {"trace": "agentic", "model": "llama3-70b", "max_model_len": 1_000_000}
    for name, fields in {"agentic": agents, "mixed": {"trace": chat}}.items():
        for policy in ("fcfs", "cascade"):
            base = cascade.Scenario(**fields, policy=policy, slo=SLO)
            scenarios = [base, base.replace(arrivals="sessions"), base.replace(timeout_s=1000)]
            open_us, sessions_us, timeouts_us = microseconds_a_request(scenarios)
            report(f"{name}, {policy}, a request played open", open_us, "µs")
            report("  as sessions", sessions_us / open_us, "×", at_most=1.3)
            report("  open, with a timeout", timeouts_us / open_us, "×")


if __name__ == "__main__":
    main()
