# What the synthetic stand-ins need beyond Table II (paper.yaml). docs/traces.md gives the method.
#
# From third parties' published statistics of the Qwen-Bailian traces:
#   ideal_hit_rate, follow_up_share, think_time_s (percentile: seconds), peak_to_mean_rate.
# Assumed:
#   the other percentiles of `input` and `output`, chosen so that the means come out as published,
#   and `drift_phases`, which keep the classes' busy spells apart.
chatbot:
  ideal_hit_rate: 0.58
  follow_up_share: 0.46
  think_time_s: {10: 22, 50: 102, 90: 712}
  peak_to_mean_rate: 1.63
  drift_phases: [0.10, 0.55, 0.30]
  input: {1: 24, 25: 400, 75: 3200, 99.9: 24000}
  output: {1: 8, 25: 165, 75: 590, 99.9: 3500}
tool-agent:
  ideal_hit_rate: 0.61
  follow_up_share: 0
  think_time_s: {}
  peak_to_mean_rate: 1.54
  drift_phases: [0.45, 0.15, 0.80]
  input: {1: 48, 25: 250, 75: 1150, 99.9: 14000}
  output: {1: 2, 25: 14, 75: 90, 99.9: 2500}
coder:
  ideal_hit_rate: 0.66
  follow_up_share: 0.39
  think_time_s: {10: 2.7, 50: 102, 90: 929}
  peak_to_mean_rate: 1.53
  drift_phases: [0.70, 0.85, 0.05]
  input: {1: 150, 25: 2200, 75: 9800, 99.9: 16000}
  output: {1: 10, 25: 190, 75: 1000, 99.9: 12000}
reasoning:
  ideal_hit_rate: 0.46
  follow_up_share: 0.11
  think_time_s: {10: 1.3, 50: 14, 90: 218}
  peak_to_mean_rate: 1.6 # published: 7, a burst of unknown length that a slow drift cannot stand for
  drift_phases: [0.95, 0.35, 0.60]
  input: {1: 30, 25: 800, 75: 6200, 99.9: 36000}
  output: {1: 100, 25: 800, 75: 4300, 99.9: 48000}
