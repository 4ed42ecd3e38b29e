"""The records that a policy sees. None of them holds a request's true output length."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from cascade.compiler import Int32, Record
from cascade.profiles.step_times import TABLE_TOKENS
from cascade.traces.trace import EXTRA_COLUMNS

Floats = NDArray[np.float64]

NOBODY = -1

# Tiers of the queue, in the order in which they are served.
RESUMING = 0  # a preempted decode
TIER_1 = 1
TIER_2 = 2
UNPLACED = 3  # just arrived

# The sources of a restore, in the order in which they extend a prefix.
LOCAL_DRAM, REMOTE_DRAM, FROM_NVME = range(3)
LEGS = 3

POLICY_MEMORY = 65_536
MOST_CANDIDATES = 64  # of a cache's holds, that the evict hook is asked about at a time, in turn

# What the predictors tell apart. Beyond so many classes, some share what is learnt.
LEARNT_CLASSES, OCTAVES, GAP_KINDS, GAP_BINS = 64, 32, 3, 36


class Request(Record):
    """A request as a hook sees it. Times are seconds on the simulation's clock."""

    arrival_s: float  # when it was sent; a retry is a new request to the server
    deadline_s: float  # arrival plus its TTFT target
    tpot_target_s: float  # its TPOT target
    budget_s: float  # Eq. 4 on arrival, counting every hit as reused
    estimate_s: float  # Eq. 3 at the last restore decision or promotion
    admitted_s: float  # when it was last admitted
    memory: float  # the policy's own; zero at the start
    handoff_s: float  # predicted, from the end of its prefill to its first token; zero unless a prefill pool has it
    gap_s: float  # from the end of the turn before it to its own arrival; negative if it follows none
    session_start_s: float  # when the first of the turns that it follows arrived; or it did, if there is none
    ended_s: float  # once it has ended
    index: Int32  # its row of the trace, which is the order of arrival unless it is played as sessions
    class_index: Int32  # its class, numbered from zero
    tenant_index: Int32  # its tenant; or its class, in a trace without tenants
    input_tokens: Int32  # the length of its prompt
    prefill_tokens: Int32  # the prompt, and after a decode's preemption also what it had generated
    computed_tokens: Int32  # of those; until it is admitted, how many it expects to reuse
    chunk_tokens: Int32  # its part of the current step
    generated_tokens: Int32  # up to date while it prefills, and at its end
    preemptions: Int32  # how often it has been preempted
    tier: Int32  # 1 or 2; 3 on arrival, and 0 for a preempted decode
    is_admitted: bool  # it holds a batch slot and HBM
    has_ended: bool  # for the after_step hook; also when its client gives up, before its first token
    rank_can_grow: bool  # an order hook sets it, to be asked again whenever this request is first in line
    may_be_promoted_late: bool  # a tier hook sets it, to be asked even after the deadline once this leads Tier-2
    is_followed: bool  # the next turn has arrived
    was_held: bool  # when it arrived, the turn before it still had a hold on HBM
    previous: Int32  # the engine's own: the row of its agent's turn before it, or −1
    session: Int32  # numbered from zero; in a trace without sessions, each request has its own
    turn: Int32  # its place in its session, from zero
    extra: Annotated[Floats, (np.float64, (EXTRA_COLUMNS,))]  # the trace's columns that were named extra_0 to extra_3


class Instance(Record):
    """One copy of the model, with the requests that were routed to it."""

    now_s: float  # the present time
    index: int  # numbered from zero
    steps: int  # how many it has run
    decodes: int  # requests that are generating
    decode_context_tokens: int  # the sum of their contexts
    prefills: int  # requests that are admitted, and still to be prefilled
    pending_tokens: int  # to be prefilled, for all its requests
    tier2_pending_tokens: int  # the part of those in Tier-2
    tier2_requests: int  # in Tier-2, and still to be prefilled
    unfinished_requests: int  # waiting or running
    prompt_tokens: int  # the sum of their whole prompts
    routed_requests: int  # since the start
    hbm_hit_tokens: int  # the prefix in its HBM of the request being routed
    is_home: bool  # it had the turn before the request being routed
    free_hbm_tokens: int  # that no admitted request holds; for the route, admit and local_prefill hooks
    tpot_slack_s: float  # the longest step that keeps every decode in its TPOT target; for chunk_size, local_prefill
    deadline_slack_s: float  # the same, if a first token that came early counted as on its deadline


class Attention(Record):
    """The time that attention adds to a step, as linear terms."""

    base_s: float  # for any step
    prefill_token_s: float  # for each prefill token
    prefill_pair_s: float  # for each pair of a prefill token and a token that it attends to
    decode_sequence_s: float  # for each decode
    decode_context_s: float  # for each token of the decodes' contexts


class Window(Record):
    """The time of the layers in which a token attends to a limited number of others: sliding-window or sparse ones."""

    tokens: int  # that limit
    prefill_pair_s: float  # for each pair within it
    decode_context_s: float  # for each token of the decodes' contexts within it


class PolicyState(Record):
    """The settings, the step times and the policy's memory. There is one for each pool of instances."""

    guardband: float  # γ of Eq. 3
    tier2_share: float  # of prefill tokens, kept for Tier-2
    chunk_size: int  # the scenario's token budget for a step
    max_batch_size: int  # the most requests that run on an instance
    block_size: int  # tokens in a KV block
    hbm_tokens: int  # an instance's KV capacity
    least_decode_load_s: float  # of any instance, when the router last looked; for the load-aware router
    running_hook: int  # the engine's own: which of a user's hooks to blame for an exception
    running_line: int  # the engine's own: the line that this hook has reached, counted from its first
    decode_only: Attention  # in a step without prefills
    mixed: Attention  # in a step with prefills
    window: Window  # in a step of either kind
    reread_pairs: float  # what a chunk pays for each token of its context, in pairs; above zero with MLA
    launch_floor_s: float  # the least that a step takes without a CUDA graph
    graph_tokens: int  # the largest step that has one
    instances: int  # that hooks see in this pool
    ranks: int  # attention ranks that step together; a hook sees each of them as an instance
    only_prefills: bool  # it is a prefill pool's
    decode_tokens: int  # what a decode takes of a step's token budget: one, and its drafts
    accepted_tokens: float  # what a step yields for a decode, on average
    drafting_s: Annotated[Floats, (np.float64, (TABLE_TOKENS + 1,))]  # what drafting adds to a step, by its decodes
    experts_s: Annotated[Floats, (np.float64, (TABLE_TOKENS + 1,))]  # what several ranks share, by all their tokens
    by_tokens_s: Annotated[Floats, (np.float64, (TABLE_TOKENS + 1,))]  # a step's time but for attention, by its tokens
    mean_outputs: Annotated[Floats, (np.float64, (LEARNT_CLASSES * OCTAVES,))]  # the predictors' own
    outputs_seen: Annotated[Floats, (np.float64, (LEARNT_CLASSES * OCTAVES,))]  # the predictors' own
    gaps: Annotated[Floats, (np.float64, (LEARNT_CLASSES * GAP_KINDS, GAP_BINS + 2))]  # the predictors' own
    memory: Annotated[Floats, (np.float64, (POLICY_MEMORY,))]  # the policy's own; zeros at the start


class Cached(Record):
    """A request's KV in one KV tier, as the retain, evict and prefetch hooks see it."""

    kv_tier: int  # 0 for HBM, 1 for DRAM and 2 for NVMe
    tokens: int  # its prompt, and its output where that was generated on this pool
    idle_s: float  # since the request ended; zero until then
    reload_s: float  # to bring it all to HBM from the next tier down, over idle links; infinite if there is none
    is_held_above: bool  # a faster tier has it, and holds it
    can_move_down: bool  # it can be copied from HBM later on, which a model with windows or states does not allow


class Offer(Record):
    """A request's cached prefix: the part in HBM, then what local DRAM, remote DRAM and NVMe each add, at what cost."""

    hbm_tokens: int  # already in this instance's HBM
    hit_tokens: int  # the whole prefix, in all tiers
    end_tokens: Annotated[NDArray[np.int64], (np.int64, (LEGS,))]  # by source: where its part ends
    overhead_s: Annotated[Floats, (np.float64, (LEGS,))]  # by source: the waits and δ of the links that it adds
    seconds_per_token: Annotated[Floats, (np.float64, (LEGS,))]  # by source: over all its links
    nvme_node: int  # the node whose NVMe has the last part
