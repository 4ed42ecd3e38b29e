# What `cascade run` does with no arguments: the default cluster, which is the paper's Qwen one, on the synthetic
# Mixed trace, at a load just past what FCFS can carry. The cluster is left unset, so that a profile can bring its own.
format_version: 1
trace: mixed
load: 1.1
