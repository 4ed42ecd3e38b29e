# Figures reported by Adnan et al., "Cascade", arXiv:2608.06557.

# Table II. Lengths are p50, p95 and p99, in tokens, over a two-hour window.
duration_s: 7200
classes:
  chatbot: {requests: 43058, input: [1046, 8808, 14364], output: [375, 1032, 1641]}
  tool-agent: {requests: 172800, input: [574, 2491, 6294], output: [39, 328, 1006]}
  coder: {requests: 43011, input: [4540, 13406, 14406], output: [469, 2699, 5842]}
  reasoning: {requests: 10812, input: [3680, 16221, 24972], output: [1665, 12669, 34686]}

# Table II again. `shares` follow section V-A, in the order of the classes above.
mixtures:
  mixed:
    {requests: 269681, shares: [43058, 172800, 43011, 10812], input: [886, 10749, 13792], output: [86, 1478, 4812]}
  chatbot-heavy:
    {requests: 54390, shares: [3, 1, 1, 1], input: [1016, 9086, 14188], output: [328, 1095, 2178]}
  tool-agent-heavy:
    {requests: 73965, shares: [1, 3, 1, 1], input: [627, 3281, 11183], output: [47, 546, 1671]}
  coder-heavy:
    {requests: 54345, shares: [1, 1, 3, 1], input: [2883, 13264, 14311], output: [348, 2465, 5711]}
  reasoning-heavy:
    {requests: 23756, shares: [1, 1, 1, 3], input: [1298, 13421, 22301], output: [425, 8477, 22248]}
  uniform:
    {requests: 41923, shares: [1, 1, 1, 1], input: [1430, 13034, 19081], output: [390, 5028, 14630]}

# Section V-A: the clusters that serve Mixed. On them FCFS violates 50% to 70% (Figure 12).
mixed_instances: {qwen2.5-72b-mha: 9, llama3-70b: 6, llama3-405b: 12}
fcfs_violation_rate: 0.6

# The loads of Figures 14 and 15.
qps_steps: [32, 36, 40, 44, 48]

# Table I.
deployments:
  qwen2.5-72b-mha: {weights: nvfp4, kv_dtype: fp8, hardware: gb200, tensor_parallel: 4, attention: MHA}
  llama3-70b: {weights: nvfp4, kv_dtype: fp8, hardware: gb200, tensor_parallel: 4, attention: GQA}
  llama3-405b: {weights: nvfp4, kv_dtype: fp8, hardware: gb200, tensor_parallel: 4, attention: GQA}

# Table III.
slos:
  qwen2.5-72b-mha: &qwen
    ttft_s: {chatbot: 1.83, tool-agent: 0.35, coder: 3.49, reasoning: 4.23}
    tpot_s: 0.05
  qwen2.5-72b: *qwen
  llama3-70b:
    ttft_s: {chatbot: 2.60, tool-agent: 0.83, coder: 6.08, reasoning: 9.88}
    tpot_s: 0.1
  llama3-405b:
    ttft_s: {chatbot: 6.20, tool-agent: 1.60, coder: 14.50, reasoning: 21.70}
    tpot_s: 0.2
