# The numeric claims in the text of Adnan et al., "Cascade", arXiv:2608.06557, by figure, in our words.
#
# The paper's value is one of `about`, `between`, `at_least` and `at_most`. Ours are computed by the figure's recipe.
# `of_cascade` marks a claim that is also judged for cascade-literal, and `load_free` one that no load bears on.
# `because` is what we found behind a difference on the stand-ins. It shows only where the claim does not hold.
fig04_deep_tier:
  reuse-saves-compute: {claim: "Reusing a prefix of a 64k prompt saves up to 75% of its prefill compute", unit: rate, about: 0.75}
  nvme-breaks-the-slo: {claim: "Restoring that prefix from NVMe takes the first token past its SLO", unit: of_target, at_least: 1}
fig05_blocking:
  fcfs-queues-for-tens-of-seconds: {claim: "FCFS often queues a request for tens of seconds (our p90)", unit: seconds, at_least: 10}
  least-intrinsic-budget: {claim: "Intrinsic budgets start at 2 s (our lowest p5)", unit: seconds, about: 2, load_free: true}
  most-intrinsic-budget: {claim: "Intrinsic budgets reach over 20 s (our highest p95)", unit: seconds, at_least: 20, load_free: true}
fig08_goodput:
  goodput-gain: {claim: "Cascade has 2.4× the goodput of FCFS on average (our geometric mean)", unit: ratio, at_least: 2.4, of_cascade: true}
  fewer-violations: {claim: "Cascade has 40% fewer violations than FCFS on average", unit: rate, at_least: 0.4, of_cascade: true}
  best-goodput-everywhere: {claim: "Cascade has the highest goodput on every trace (share of clusters)", unit: rate, at_least: 1, of_cascade: true}
  gain-on-mixed: {claim: "Cascade has 2.7× the goodput of FCFS on Mixed with Llama-405B", unit: ratio, at_least: 2.7, of_cascade: true}
  gain-on-light-traces: {claim: "On Tool&Agent Heavy and Reasoning Heavy the gain is only 1.1× to 1.5×", unit: ratio, between: [1.1, 1.5], of_cascade: true}
fig09_ttft_by_class:
  second-peak: {claim: "Under FCFS and EDF every class has a second peak of TTFT at 100 s to 1,000 s", unit: seconds, between: [100, 1000]}
  single-peak: {claim: "Under Cascade every class peaks near 0.1 s", unit: seconds, about: 0.1, of_cascade: true}
fig10_fairness:
  cascade-is-fair: {claim: "Cascade's Jain index is 0.98 to 1.0 for every model and trace", unit: index, between: [0.98, 1], of_cascade: true}
  sjf-is-least-fair: {claim: "SJF is the least fair on every trace (share of clusters)", unit: rate, at_least: 1}
  sjf-fairness-falls: {claim: "SJF's index falls to about 0.6 on Coder Heavy and ChatBot Heavy with Llama-405B", unit: index, about: 0.6}
  fcfs-fails-evenly: {claim: "FCFS and EDF have an index of 0.95 to 0.99", unit: index, between: [0.95, 0.99]}
  fcfs-fairness-dips: {claim: "Their index dips to 0.91 on Reasoning with Qwen", unit: index, about: 0.91}
fig11_causes:
  fcfs-violation-count: {claim: "FCFS has 150,000 violations on Mixed with Qwen", unit: count, about: 150000}
  cascade-violation-count: {claim: "Cascade brings them down to 4,000", unit: count, at_most: 4000, of_cascade: true}
  llama-violations-are-queueing: {claim: "On the Llama models, most of the baselines' violations come from queueing", unit: rate, at_least: 0.5}
fig12_by_length:
  fcfs-in-every-bin: {claim: "FCFS and EDF violate 50% to 70% in every length bin", unit: rate, between: [0.5, 0.7]}
  sjf-on-the-shortest: {claim: "SJF violates 12% to 16% of the shortest requests", unit: rate, between: [0.12, 0.16]}
  sjf-on-the-longest: {claim: "SJF violates 65% to 72% at p99+", unit: rate, between: [0.65, 0.72]}
  cascade-in-every-bin: {claim: "Cascade violates only 2% to 15% in every length bin", unit: rate, at_most: 0.15, of_cascade: true}
fig13_capacity:
  fcfs-goodput-when-small: {claim: "With two instances fewer, FCFS and EDF fall to 0.05× of FCFS's full goodput", unit: ratio, about: 0.05}
  fcfs-violations-when-small: {claim: "With two instances fewer, FCFS and EDF violate over 90%", unit: rate, at_least: 0.9}
  cascade-goodput-when-small: {claim: "On 7 Qwen instances, Cascade has 2.4× the goodput of FCFS on 9", unit: ratio, at_least: 2.4, of_cascade: true}
  cascade-violations-when-small: {claim: "On 7 Qwen instances, Cascade violates under 16%", unit: rate, at_most: 0.16, of_cascade: true}
  fewer-gpus: {claim: "Cascade matches FCFS's goodput with 22% fewer GPUs (the largest cut tried is 22%)", unit: rate, at_least: 0.22, of_cascade: true}
fig14_load:
  close-at-32-qps: {claim: "At 32 QPS all four policies are close in goodput", unit: ratio, about: 1, of_cascade: true}
  fcfs-goodput-at-48-qps: {claim: "At 48 QPS, FCFS and EDF fall to 0.05× of FCFS's goodput at 32", unit: ratio, about: 0.05}
  fcfs-violations-at-48-qps: {claim: "At 48 QPS, FCFS and EDF violate over 90%", unit: rate, at_least: 0.9}
  sjf-goodput-at-48-qps: {claim: "At 48 QPS, SJF keeps 0.47× that goodput", unit: ratio, about: 0.47}
  sjf-violations-at-48-qps: {claim: "At 48 QPS, SJF violates 43%", unit: rate, about: 0.43}
  cascade-goodput-at-48-qps: {claim: "At 48 QPS, Cascade has 1.5× that goodput", unit: ratio, at_least: 1.5, of_cascade: true}
  cascade-violations-at-48-qps: {claim: "At 48 QPS, Cascade violates 14%", unit: rate, at_most: 0.14, of_cascade: true}
fig15_ttft_by_load:
  fcfs-crosses-by-36-qps: {claim: "FCFS and EDF cross the TTFT target by 36 QPS (our p95 and loosest target)", unit: of_target, at_least: 1}
  fcfs-reaches-1000-s: {claim: "At 48 QPS their TTFT reaches 1,000 s (our p95)", unit: seconds, about: 1000}
  sjf-median-stays-under: {claim: "At 48 QPS, SJF's median TTFT stays under the target", unit: of_target, at_most: 1}
  sjf-tail-crosses: {claim: "At 48 QPS, SJF's p95 is over the target", unit: of_target, at_least: 1}
  cascade-tail-at-48-qps: {claim: "At 48 QPS, Cascade's p95 TTFT is 3.5 s", unit: seconds, at_most: 3.5, of_cascade: true}
fig16_attainment:
  best-in-every-class: {claim: "Cascade has the best attainment in every class and model (share of them)", unit: rate, at_least: 1, of_cascade: true}
tables:
  heavy-mixture-lengths: {claim: "The heavy mixtures of section V-A have the length percentiles of Table II (ours ÷ the table's)", unit: ratio, about: 1}
  slos-follow-the-rule: {claim: "Table III is 10× the isolated TTFT and 5× the isolated TPOT (ours ÷ the table's)", unit: ratio, about: 1}
