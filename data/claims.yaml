# The numeric claims in the text of Adnan et al., "Cascade", arXiv:2608.06557, by figure, in our words.
#
# The paper's value is one of `about`, `between`, `at_least` and `at_most`. Ours are computed by the figure's recipe.
# `of_cascade` marks a claim that is also judged for cascade-literal.
# `because` is what we found behind a difference in a full run on the synthetic traces, and shows only for such a run.

fig04_deep_tier:
  reuse-saves-compute:
    claim: Reusing a prefix of a 64k prompt saves up to 75% of its prefill compute
    unit: rate
    about: 0.75
    because: The last quarter of a prompt attends to all the rest, so it costs more than a quarter of the prefill.
  nvme-breaks-the-slo:
    claim: Restoring that prefix from NVMe takes the first token past its SLO
    unit: of_target
    at_least: 1

fig05_blocking:
  fcfs-queues-for-tens-of-seconds:
    claim: FCFS often queues a request for tens of seconds (our p90)
    unit: seconds
    at_least: 10
  least-intrinsic-budget:
    claim: Intrinsic budgets start at 2 s (our lowest p5)
    unit: seconds
    about: 2
    because: >-
      A budget cannot exceed its SLO, and Table III gives Tool&Agent 0.35 s on Qwen. The paper's range must be of
      typical budgets, not of all.
  most-intrinsic-budget:
    claim: Intrinsic budgets reach over 20 s (our highest p95)
    unit: seconds
    at_least: 20

fig08_goodput:
  goodput-gain:
    claim: Cascade has 2.4× the goodput of FCFS on average (our median of the clusters)
    unit: ratio
    at_least: 2.4
    of_cascade: true
  fewer-violations:
    claim: Cascade has 40% fewer violations than FCFS on average
    unit: rate
    at_least: 0.4
    of_cascade: true
  best-goodput-everywhere:
    claim: Cascade has the highest goodput on every trace (share of clusters)
    unit: rate
    at_least: 1
    of_cascade: true
    because: >-
      SJF has more goodput on some Llama clusters, mostly those of one class. It gives up a few long prompts, which
      frees the most prefill for the fewest output tokens; Figure 10 shows what that costs in fairness.
  gain-on-mixed:
    claim: Cascade has 2.7× the goodput of FCFS on Mixed with Llama-405B
    unit: ratio
    at_least: 2.7
    of_cascade: true
    because: >-
      Cascade serves nearly all the offered tokens here, so the ratio cannot be higher. FCFS's violations fall mostly
      on Tool&Agent, whose outputs are short, and it keeps about half of the tokens.
  gain-on-light-traces:
    claim: On Tool&Agent Heavy and Reasoning Heavy the gain is only 1.1× to 1.5×
    unit: ratio
    between: [1.1, 1.5]
    of_cascade: true
    because: >-
      These traces are not light here. The paper gives no cluster sizes for them, and we offer each instance as much
      work as on Mixed.

fig09_ttft_by_class:
  second-peak:
    claim: Under FCFS and EDF every class has a second peak of TTFT at 100 s to 1,000 s
    unit: seconds
    between: [100, 1000]
  single-peak:
    claim: Under Cascade every class peaks near 0.1 s
    unit: seconds
    about: 0.1
    of_cascade: true
    because: >-
      Least-budget-first lets a request with a loose target wait until its budget is nearly spent, so in busy spells
      Coder and Reasoning gather just under their SLOs.

fig10_fairness:
  cascade-is-fair:
    claim: Cascade's Jain index is 0.98 to 1.0 for every model and trace
    unit: index
    between: [0.98, 1]
    of_cascade: true
    because: >-
      On Qwen, Tool&Agent's target is 0.35 s, about the time that its longest prompts need to prefill. Most of the
      last bin is late under any policy.
  sjf-is-least-fair:
    claim: SJF is the least fair on every trace (share of clusters)
    unit: rate
    at_least: 1
  sjf-fairness-falls:
    claim: SJF's index falls to about 0.6 on Coder Heavy and ChatBot Heavy with Llama-405B
    unit: index
    about: 0.6
    because: >-
      SJF's unfairness grows with the overload, and the matched point overloads these clusters only in their busy
      spells. With half as much load again, its index on Coder Heavy does fall below 0.6.
  fcfs-fails-evenly:
    claim: FCFS and EDF have an index of 0.95 to 0.99
    unit: index
    between: [0.95, 0.99]
    because: >-
      The exceptions are Tool&Agent on Qwen, whose longest prompts are late under any policy, and clusters on which
      nearly everything fails, so that the index compares a handful of successes.
  fcfs-fairness-dips:
    claim: Their index dips to 0.91 on Reasoning with Qwen
    unit: index
    about: 0.91
    because: >-
      In a busy spell the queue is minutes long, which dwarfs the differences between prompts, so all bins fail alike.

fig11_causes:
  fcfs-violation-count:
    claim: FCFS has 150,000 violations on Mixed with Qwen
    unit: count
    about: 150000
    because: The calibration sets it, since 60% of the requests of our Mixed trace are over 160,000.
  cascade-violation-count:
    claim: Cascade brings them down to 4,000
    unit: count
    at_most: 4000
    of_cascade: true
    because: >-
      The synthetic trace's busy spells offer more than the cluster can serve, and Cascade sets the excess aside in
      Tier-2. The paper's own 2% to 15% in every bin would also come to more than 4,000.
  llama-violations-are-queueing:
    claim: On the Llama models, most of the baselines' violations come from queueing
    unit: rate
    at_least: 0.5

fig12_by_length:
  fcfs-in-every-bin:
    claim: FCFS and EDF violate 50% to 70% in every length bin
    unit: rate
    between: [0.5, 0.7]
  sjf-on-the-shortest:
    claim: SJF violates 12% to 16% of the shortest requests
    unit: rate
    between: [0.12, 0.16]
    because: >-
      On the Llama models the shortest prompts go first and hardly ever miss. On Qwen they miss while waiting for the
      NVMe link, whose speed is assumed.
  sjf-on-the-longest:
    claim: SJF violates 65% to 72% at p99+
    unit: rate
    between: [0.65, 0.72]
    because: >-
      On the Llama models the matched load is only just past saturation, so SJF starves the longest prompts only in
      busy spells. With a tenth more load they pass the paper's range.
  cascade-in-every-bin:
    claim: Cascade violates only 2% to 15% in every length bin
    unit: rate
    at_most: 0.15
    of_cascade: true
    because: >-
      On Qwen the last bin holds Tool&Agent prompts that cannot be prefilled in 0.35 s even alone on an instance, and
      ChatBot prompts with little to spare.

fig13_capacity:
  fcfs-goodput-when-small:
    claim: With two instances fewer, FCFS and EDF fall to 0.05× of FCFS's full goodput
    unit: ratio
    about: 0.05
    because: >-
      Once collapsed, FCFS's goodput is what it served before its queue built up. The synthetic trace starts cold and
      below its peak, which gives Qwen a grace period; Llama-405B is overloaded at once.
  fcfs-violations-when-small:
    claim: With two instances fewer, FCFS and EDF violate over 90%
    unit: rate
    at_least: 0.9
  cascade-goodput-when-small:
    claim: On 7 Qwen instances, Cascade has 2.4× the goodput of FCFS on 9
    unit: ratio
    at_least: 2.4
    of_cascade: true
  cascade-violations-when-small:
    claim: On 7 Qwen instances, Cascade violates under 16%
    unit: rate
    at_most: 0.16
    of_cascade: true
  fewer-gpus:
    claim: Cascade matches FCFS's goodput with 22% fewer GPUs (the largest cut tried is 22%)
    unit: rate
    at_least: 0.22
    of_cascade: true

fig14_load:
  close-at-32-qps:
    claim: At 32 QPS all four policies are close in goodput
    unit: ratio
    about: 1
    of_cascade: true
    because: FCFS already has violations at that load, which Cascade avoids.
  fcfs-goodput-at-48-qps:
    claim: At 48 QPS, FCFS and EDF fall to 0.05× of FCFS's goodput at 32
    unit: ratio
    about: 0.05
    because: >-
      Once collapsed, FCFS's goodput is what it served before its queue built up. The synthetic trace starts cold and
      below its peak, which gives it a grace period.
  fcfs-violations-at-48-qps:
    claim: At 48 QPS, FCFS and EDF violate over 90%
    unit: rate
    at_least: 0.9
    because: >-
      The requests that pass arrive before the queue has built up; after the first third of the trace none does.
  sjf-goodput-at-48-qps:
    claim: At 48 QPS, SJF keeps 0.47× that goodput
    unit: ratio
    about: 0.47
    because: >-
      Our SJF is limited by the NVMe link, whose speed is assumed, and not by the GPUs: it loses the requests that
      wait for a restore and serves nearly all the rest.
  sjf-violations-at-48-qps:
    claim: At 48 QPS, SJF violates 43%
    unit: rate
    about: 0.43
    because: >-
      Our SJF is limited by the NVMe link, whose speed is assumed, and not by the GPUs: it loses the requests that
      wait for a restore and serves nearly all the rest.
  cascade-goodput-at-48-qps:
    claim: At 48 QPS, Cascade has 1.5× that goodput
    unit: ratio
    at_least: 1.5
    of_cascade: true
    because: >-
      The load is itself 1.5 times as high, so Cascade would have to serve as large a share of it as FCFS does at 32 QPS.
  cascade-violations-at-48-qps:
    claim: At 48 QPS, Cascade violates 14%
    unit: rate
    at_most: 0.14
    of_cascade: true

fig15_ttft_by_load:
  fcfs-crosses-by-36-qps:
    claim: FCFS and EDF cross the TTFT target by 36 QPS (our p95 and loosest target)
    unit: of_target
    at_least: 1
  fcfs-reaches-1000-s:
    claim: At 48 QPS their TTFT reaches 1,000 s (our p95)
    unit: seconds
    about: 1000
  sjf-median-stays-under:
    claim: At 48 QPS, SJF's median TTFT stays under the target
    unit: of_target
    at_most: 1
  sjf-tail-crosses:
    claim: At 48 QPS, SJF's p95 is over the target
    unit: of_target
    at_least: 1
  cascade-tail-at-48-qps:
    claim: At 48 QPS, Cascade's p95 TTFT is 3.5 s
    unit: seconds
    at_most: 3.5
    of_cascade: true
    because: >-
      Over 5% of the requests go to Tier-2, so the p95 is one of them. Nothing is dropped, and they wait until the
      overload ends. For the paper's 14% of violations to fit under 3.5 s, its Tier-2 must drain quickly.

fig16_attainment:
  best-in-every-class:
    claim: Cascade has the best attainment in every class and model (share of them)
    unit: rate
    at_least: 1
    of_cascade: true
    because: >-
      On the Llama models SJF is under a point ahead for ChatBot and Tool&Agent, the classes with short prompts.
      Cascade leads in the others, and in all on Qwen.

tables:
  heavy-mixture-lengths:
    claim: The heavy mixtures of section V-A have the length percentiles of Table II (ours ÷ the table's)
    unit: ratio
    about: 1
    because: >-
      With a sixth of the requests from each other class, as the text says, the long classes would set the tails.
      Table II's are far shorter, so its mixtures cannot have those shares.
  slos-follow-the-rule:
    claim: Table III is 10× the isolated TTFT and 5× the isolated TPOT (ours ÷ the table's)
    unit: ratio
    about: 1
    because: >-
      The paper's GB200 profiles are not public. On NVIDIA's kernel times Qwen and Llama-70B are about equally fast,
      yet Table III gives Llama-70B up to 2.4 times Qwen's targets.
