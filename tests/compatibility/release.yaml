exports:
  cascade.CascadeError:
    attributes: []
  cascade.CascadeWarning:
    attributes: []
  cascade.Comparison:
    attributes: [table]
    load: {folder: '0', (required): folder}
    save: {self: '0', folder: '1', (required): self folder}
    __init__: {results: '0', (required): results}
  cascade.Figure:
    attributes: [chart, claims, conclusion, numbers, table]
    save: {self: '0', folder: '1', (required): self folder}
    __init__: {name: '0', '**': any, (required): name}
  cascade.Policy:
    attributes: []
    accept: {request: '0', instance: '1', state: '2', offer: '3', (required): request instance state offer}
    admit: {request: '0', instance: '1', state: '2', (required): request instance state}
    after_step: {request: '0', instance: '1', state: '2', (required): request instance state}
    chunk_size: {request: '0', instance: '1', state: '2', (required): request instance state}
    order: {request: '0', instance: '1', state: '2', (required): request instance state}
    replace: {self: '0', '**': any, (required): self}
    restore: {request: '0', instance: '1', state: '2', offer: '3', (required): request instance state offer}
    route: {request: '0', instance: '1', state: '2', (required): request instance state}
    spill: {request: '0', instance: '1', state: '2', round_trip_s: '3', (required): request instance state round_trip_s}
    tier: {request: '0', instance: '1', state: '2', (required): request instance state}
    victim: {request: '0', instance: '1', state: '2', (required): request instance state}
    __init__: {route: keyword, order: keyword, tier: keyword, restore: keyword, victim: keyword, spill: keyword, chunk_size: keyword,
      after_step: keyword, accept: keyword, admit: keyword, (required): ''}
  cascade.Result:
    attributes: [provenance, requests, scenario, summary]
    explain: {self: '0', request: '1', against: keyword = None, (required): self request}
    load: {folder: '0', (required): folder}
    save: {self: '0', folder: '1', (required): self folder}
    save_perfetto: {self: '0', path: '1', start_s: '2', end_s: '3', (required): self path start_s end_s}
    __init__: {scenario: '0', summary: '1', requests: '2', provenance: '3', (required): scenario summary requests provenance}
  cascade.Scenario:
    attributes: [backend, block_size, blocking_restore, chunk_size, concurrency, dram_gb, dram_gb_per_s, duration_s, estimator_bias,
      guardband, hardware, hbm_kv_tokens, instances, kv_dtype, length_scale, load, max_batch_size, max_model_len, model, nvme_gb,
      nvme_gb_per_s, paper_traces, policy, qps, remote_gb_per_s, router, sample, seed, slo, start_s, tensor_parallel, tier2_share,
      trace, trace_block_size, trace_columns, trace_time_unit, warmup_s, weights]
    from_yaml: {text: '0', (required): text}
    load_file: {path: '0', (required): path}
    replace: {self: '0', '**': any, (required): self}
    save: {self: '0', path: '1', (required): self path}
    to_yaml: {self: '0', (required): self}
    __init__: {trace: keyword = 'mixed', trace_block_size: keyword = None, trace_time_unit: keyword = None, trace_columns: keyword,
      paper_traces: keyword = 'stand-ins', load: keyword = None, qps: keyword = None, concurrency: keyword = None, start_s: keyword
        = 0.0, duration_s: keyword = None, sample: keyword = 1.0, length_scale: keyword = 1.0, warmup_s: keyword = 0.0, seed: keyword
        = 0, model: keyword = 'qwen2.5-72b-mha', hardware: keyword = 'gb200', instances: keyword = 9, tensor_parallel: keyword
        = 4, weights: keyword = None, kv_dtype: keyword = 'fp8', chunk_size: keyword = 512, max_batch_size: keyword = 128,
      block_size: keyword = 16, max_model_len: keyword = 131072, hbm_kv_tokens: keyword = None, dram_gb: keyword = None, nvme_gb: keyword
        = None, dram_gb_per_s: keyword = None, nvme_gb_per_s: keyword = None, remote_gb_per_s: keyword = None, blocking_restore: keyword
        = False, policy: keyword = 'cascade', router: keyword = None, guardband: keyword = None, estimator_bias: keyword =
        1.0, tier2_share: keyword = 0.001, slo: keyword, backend: keyword = 'native', (required): ''}
  cascade.Trace:
    attributes: [arrival_s, block_size, cautions, checksum, class_index, class_names, conversation, duration_s, file_sha256,
      format, gaps_s, has_arrivals, ideal_hit_rate, input_tokens, name, notes, output_tokens, prefixes, recipe, seed, skipped,
      stand_in, summary, tenant_index, tenant_names, tpot_slo_s, ttft_slo_s]
    at_rate: {self: '0', qps: '1', seed: keyword = 0, (required): self qps}
    sample: {self: '0', share: '1', seed: keyword = 0, (required): self share}
    save: {self: '0', path: '1', (required): self path}
    window: {self: '0', start_s: 1 = 0, duration_s: 2 = None, (required): self}
    __init__: {name: '0', format: '1', arrival_s: '2', input_tokens: '3', output_tokens: '4', class_index: '5', class_names: '6',
      prefixes: '7', block_size: '8', skipped: 9 = 0, notes: '10', file_sha256: 11 = None, seed: 12 = None, cautions: '13',
      tenant_index: 14 = None, tenant_names: '15', conversation: 16 = None, ttft_slo_s: 17 = None, tpot_slo_s: 18 = None,
      gaps_s: 19 = None, recipe: 20 = None, (required): name format arrival_s input_tokens output_tokens class_index class_names
        prefixes block_size}
  cascade.capacity: {scenario: '0', policies: '1', find: keyword = 'load', attainment: keyword = 0.9, bin_attainment: keyword
      = 0.8, seeds: keyword = 3, gpu_hour_price: keyword = None, scheduler: keyword = None, progress: keyword = True, (required): scenario}
  cascade.charts: {}
  cascade.compare: {scenario: '0', policies: '1', progress: keyword = True, (required): scenario}
  cascade.get_policy: {name: '0', (required): name}
  cascade.load_trace: {source: '0', block_size: keyword = None, seed: keyword = 0, time_unit: keyword = None, columns: keyword
      = None, paper_traces: keyword = 'stand-ins', (required): source}
  cascade.register_policy: {name: '0', policy: '1', (required): name policy}
  cascade.simulate: {scenario: '0', progress: keyword = True, (required): scenario}
  cascade.sweep: {base: '0', axes: 1 = None, scheduler: keyword = None, workers: keyword = None, cache: keyword = True, progress: keyword
      = True, '**': any, (required): base}
  cascade.validate: {'*': any, progress: keyword = True, '**': any, (required): ''}
  cascade.charts.attainment: {plan: '0', (required): plan}
  cascade.charts.enable_offline: {(required): ''}
  cascade.charts.trace_overview: {trace: '0', (required): trace}
  cascade.charts.ttft_distribution: {comparison: '0', simulated: 1 = None, (required): comparison}
  cascade.charts.violations_by_length: {comparison: '0', (required): comparison}
  cascade.widgets.BudgetExplorer:
    attributes: [controls, decision]
    __init__: {scenario: 0 = None, (required): ''}
  cascade.widgets.Inspector:
    attributes: [controls, explanation]
    __init__: {result: '0', against: 1 = None, (required): result}
  cascade.widgets.WhatIf:
    attributes: [command, comparison, controls, yaml]
    __init__: {scenario: 0 = None, policies: '1', (required): ''}
  cascade.live.CascadeConnector: {}
  cascade.live.CascadeScheduler: {}
  cascade.live.calibrate: {url: '0', chunk_size: keyword = None, max_batch_size: keyword = None, lmcache_url: keyword = None,
    longest_probe_s: keyword = 3.0, progress: keyword = True, (required): url}
  cascade.live.load_decisions: {path: '0', (required): path}
  cascade.live.replay: {url: '0', scenario: '1', decision_log: keyword = None, timeout_s: keyword = 600.0, progress: keyword
      = True, (required): url scenario}
  cascade.live.serve: {model: '0', '*': any, config: keyword = None, log: keyword = None, (required): model}
importable_paths:
  cascade.estimator.TABLE_TOKENS: 16384
  cascade.estimator.REFERENCE_TOKENS: 4096
  cascade.estimator.new_policy_state: {step_times: '0', chunk_size: keyword, max_batch_size: keyword, block_size: keyword,
    hbm_tokens: keyword, (required): step_times chunk_size max_batch_size block_size hbm_tokens}
  cascade.estimator.believing: {state: '0', factor: '1', (required): state factor}
  cascade.estimator.attention_pairs: {context_tokens: '0', new_tokens: '1', (required): context_tokens new_tokens}
  cascade.estimator.step_s: {state: '0', decodes: '1', decode_context: '2', prefill_tokens: '3', pairs: '4', (required): state
      decodes decode_context prefill_tokens pairs}
  cascade.estimator.prefill_s: {state: '0', tokens: '1', reused_tokens: '2', decodes: '3', decode_context: '4', (required): state
      tokens reused_tokens decodes decode_context}
  cascade.estimator.chunked_s: {state: '0', chunk_size: '1', tokens: '2', reused_tokens: '3', decodes: '4', decode_context: '5',
    (required): state chunk_size tokens reused_tokens decodes decode_context}
  cascade.estimator.zero_load_recompute_s: {request: '0', state: '1', (required): request state}
  cascade.estimator.actual_load_recompute_s: {request: '0', instance: '1', state: '2', (required): request instance state}
  cascade.estimator.actual_load_s: {request: '0', instance: '1', state: '2', reused_tokens: '3', (required): request instance
      state reused_tokens}
  cascade.estimator.max_load_s: {request: '0', instance: '1', state: '2', reused_tokens: '3', (required): request instance
      state reused_tokens}
  cascade.estimator.guarded_s: {actual_s: '0', max_s: '1', guardband: '2', (required): actual_s max_s guardband}
  cascade.estimator.estimate_s: {request: '0', instance: '1', state: '2', reused_tokens: '3', (required): request instance
      state reused_tokens}
  cascade.estimator.fill_alone_s: {state: '0', tokens: '1', reused_tokens: '2', seconds: '3', (required): state tokens reused_tokens
      seconds}
  cascade.estimator.fill_estimates_s: {state: '0', requests: '1', instances: '2', seconds: '3', (required): state requests
      instances seconds}
  cascade.estimator.default_guardband: {state: '0', (required): state}
  cascade.records.TABLE_TOKENS: 16384
  cascade.records.NOBODY: -1
  cascade.records.RESUMING: 0
  cascade.records.TIER_1: 1
  cascade.records.TIER_2: 2
  cascade.records.UNPLACED: 3
  cascade.records.LOCAL_DRAM: 0
  cascade.records.REMOTE_DRAM: 1
  cascade.records.FROM_NVME: 2
  cascade.records.LEGS: 3
  cascade.records.POLICY_MEMORY: 65536
  cascade.records.Request:
    attributes: [admitted_s, arrival_s, budget_s, chunk_tokens, class_index, computed_tokens, deadline_s, estimate_s, generated_tokens,
      has_ended, index, input_tokens, is_admitted, memory, preemptions, prefill_tokens, tenant_index, tier, tpot_target_s]
  cascade.records.Instance:
    attributes: [decode_context_tokens, decodes, free_hbm_tokens, hbm_hit_tokens, index, now_s, pending_tokens, prefills,
      routed_requests, steps, tier2_pending_tokens, tier2_requests, tpot_slack_s, unfinished_requests]
  cascade.records.Attention:
    attributes: [base_s, decode_context_s, decode_sequence_s, prefill_pair_s, prefill_token_s]
  cascade.records.PolicyState:
    attributes: [block_size, by_tokens_s, chunk_size, decode_only, guardband, hbm_tokens, max_batch_size, memory, mixed, running_hook,
      tier2_share]
  cascade.records.Offer:
    attributes: [end_tokens, hbm_tokens, hit_tokens, nvme_node, overhead_s, seconds_per_token]
  cascade.scheduler.budget.budget_s: {ttft_target_s: '0', latency_s: '1', (required): ttft_target_s latency_s}
  cascade.scheduler.budget.remaining_budget_s: {initial_budget_s: '0', arrival_s: '1', now_s: '2', (required): initial_budget_s
      arrival_s now_s}
  cascade.scheduler.budget.budget_left_s: {request: '0', latency_s: '1', now_s: '2', (required): request latency_s now_s}
  cascade.scheduler.budget.actual_slack_s: {request: '0', instance: '1', state: '2', (required): request instance state}
  cascade.scheduler.budget.guarded_slack_s: {request: '0', instance: '1', state: '2', (required): request instance state}
  cascade.kv.links.LEGS: 3
  cascade.kv.links.occupy: {link: '0', now_s: '1', tokens: '2', (required): link now_s tokens}
  cascade.kv.links.delay_s: {link: '0', now_s: '1', (required): link now_s}
  cascade.kv.links.transfer_s: {size: '0', overhead_s: '1', seconds_per_unit: '2', (required): size overhead_s seconds_per_unit}
  cascade.kv.links.restorable: {budget_s: '0', overhead_s: '1', seconds_per_unit: '2', (required): budget_s overhead_s seconds_per_unit}
  cascade.kv.links.restore_s: {offer: '0', tokens: '1', (required): offer tokens}
  cascade.kv.links.restorable_tokens: {offer: '0', budget_s: '1', block_size: '2', (required): offer budget_s block_size}
  cascade.profiles.importers.aiconfigurator.import_system: {name: '0', (required): name}
  cascade.profiles.importers.aiconfigurator.import_folder: {folder: '0', (required): folder}
  cascade.cli.app:main: {(required): ''}
  cascade.live.exposition:register: {(required): ''}
scenario_defaults:
  trace: mixed
  trace_block_size: null
  trace_time_unit: null
  trace_columns: {}
  paper_traces: stand-ins
  load: null
  qps: null
  concurrency: null
  start_s: 0.0
  duration_s: null
  sample: 1.0
  length_scale: 1.0
  warmup_s: 0.0
  seed: 0
  model: qwen2.5-72b-mha
  hardware: gb200
  instances: 9
  tensor_parallel: 4
  weights: null
  kv_dtype: fp8
  chunk_size: 512
  max_batch_size: 128
  block_size: 16
  max_model_len: 131072
  hbm_kv_tokens: null
  dram_gb: null
  nvme_gb: null
  dram_gb_per_s: null
  nvme_gb_per_s: null
  remote_gb_per_s: null
  blocking_restore: false
  policy: cascade
  router: null
  guardband: null
  estimator_bias: 1.0
  tier2_share: 0.001
  slo: {}
  backend: native
flags:
  cascade: [--version]
  cascade run: [--json, --out, --trace, --trace-block-size, --trace-time-unit, --trace-columns, --paper-traces, --load, --qps,
    --concurrency, --start-s, --duration-s, --sample, --length-scale, --warmup-s, --seed, --model, --hardware, --instances,
    --tensor-parallel, --weights, --kv-dtype, --chunk-size, --max-batch-size, --block-size, --max-model-len, --hbm-kv-tokens,
    --dram-gb, --nvme-gb, --dram-gb-per-s, --nvme-gb-per-s, --remote-gb-per-s, --blocking-restore, --no-blocking-restore,
    --policy, --router, --guardband, --estimator-bias, --tier2-share, --slo, --backend]
  cascade capacity: [--find, --attainment, --bin-attainment, --seeds, --gpu-hour-price, --json, --trace, --trace-block-size,
    --trace-time-unit, --trace-columns, --paper-traces, --load, --qps, --concurrency, --start-s, --duration-s, --sample, --length-scale,
    --warmup-s, --seed, --model, --hardware, --instances, --tensor-parallel, --weights, --kv-dtype, --chunk-size, --max-batch-size,
    --block-size, --max-model-len, --hbm-kv-tokens, --dram-gb, --nvme-gb, --dram-gb-per-s, --nvme-gb-per-s, --remote-gb-per-s,
    --blocking-restore, --no-blocking-restore, --policy, --router, --guardband, --estimator-bias, --tier2-share, --slo, --backend]
  cascade validate: [--json, --out, --concurrency, --model, --hardware, --instances, --tensor-parallel, --weights, --kv-dtype,
    --chunk-size, --max-batch-size, --block-size, --max-model-len, --hbm-kv-tokens, --dram-gb, --nvme-gb, --backend]
  cascade lab: [--dir]
  cascade figures: [--quick, --bailian, --out, --parameter, -p, --scheduler]
  cascade trace: []
  cascade trace inspect: [--json, --detail, --chart, --trace-block-size, --trace-time-unit, --trace-columns, --paper-traces,
    --load, --qps, --start-s, --duration-s, --sample, --seed]
  cascade trace convert: [--out, -o, --trace-block-size, --trace-time-unit, --trace-columns, --paper-traces, --load, --qps,
    --start-s, --duration-s, --sample, --seed]
  cascade trace fetch: [--from, --mirror]
  cascade profile: []
  cascade profile import: [--out, --figure, --model, --tensor-parallel, --weights, --kv-dtype]
  cascade profile show: [--json, --model, --tensor-parallel, --weights, --kv-dtype]
  cascade cache: []
  cascade cache info: []
  cascade cache clear: [--keep-mb]
  cascade live: []
  cascade live calibrate: [--out, --chunk-size, --max-batch-size, --lmcache-url, --longest-probe-s]
  cascade live replay: [--decision-log, --timeout-s, --json, --out, --trace, --trace-block-size, --trace-time-unit, --trace-columns,
    --paper-traces, --load, --qps, --concurrency, --start-s, --duration-s, --sample, --length-scale, --warmup-s, --seed, --model,
    --hardware, --tensor-parallel, --slo]
json_keys:
  run: [completed, decode_preemptions, dram_hit_rate, engine_cpu_s, goodput_tokens_per_s, hbm_hit_rate, jain_index, jain_index_by_class,
    jain_index_by_tenant, nvme_hit_rate, offered_tokens_per_s, policy, preemptions, prefix_hit_rate, rejected, requests, shed,
    skipped, stand_in, tier2_fraction, tier2_wait_p50_s, tier2_wait_p99_s, tpot_mean_s, tpot_p99_s, tpot_violation_rate, trace,
    ttft_mean_s, ttft_p50_s, ttft_p90_s, ttft_p95_s, ttft_p99_s, ttft_violation_rate, violation_rate, violation_rate_by_class,
    violation_rate_by_class.default, violation_rate_by_length, violation_rate_by_tenant, violation_rate_by_tenant.a, violation_rate_by_tenant.b,
    violations_by_cause, violations_by_cause.compound, violations_by_cause.infeasible, violations_by_cause.preemption, violations_by_cause.queue,
    violations_by_cause.rejected, violations_by_cause.restore, violations_by_cause.tpot, window_s]
  capacity: [cost, cost_per_million_tokens, fair_capacity_load, fair_capacity_load_max, fair_capacity_load_min, gpu_hours,
    gpus, limited_by, policy, problem, qps, seeds, stand_in, trace]
  capacity --find instances: [cost, cost_per_million_tokens, fewest_instances, fewest_instances_max, fewest_instances_min,
    gpu_hours, gpus, limited_by, policy, problem, qps, seeds, stand_in, trace]
  validate: [kind, measured_tpot_mean_s, measured_tpot_p99_s, measured_ttft_mean_s, measured_ttft_p99_s, name, notes, rows,
    simulated_tpot_mean_s, simulated_tpot_p99_s, simulated_ttft_mean_s, simulated_ttft_p99_s, tpot_mean_error, tpot_median_absolute_error,
    tpot_median_signed_error, tpot_p90_absolute_error, tpot_p99_error, ttft_mean_error, ttft_median_absolute_error, ttft_median_signed_error,
    ttft_p90_absolute_error, ttft_p99_error]
  trace inspect: [block_size, duration_s, format, ideal_hit_rate, input_tokens, output_tokens, requests, skipped, stand_in]
  trace inspect --detail: [block_size, duration_s, format, hit_rate_by_cache_size, hit_rate_by_cache_size.cache_tokens, hit_rate_by_cache_size.hit_rate,
    ideal_hit_rate, input_percentiles, input_percentiles.p50, input_percentiles.p95, input_percentiles.p99, input_tokens,
    output_percentiles, output_percentiles.p50, output_percentiles.p95, output_percentiles.p99, output_tokens, rate_over_time,
    rate_over_time.end_s, rate_over_time.qps, rate_over_time.start_s, requests, skipped, stand_in]
  profile show: [kind, name, source, value]
returned_objects:
  Result.summary: [completed, decode_preemptions, dram_hit_rate, engine_cpu_s, goodput_tokens_per_s, hbm_hit_rate, jain_index,
    jain_index_by_class, jain_index_by_tenant, nvme_hit_rate, offered_tokens_per_s, policy, preemptions, prefix_hit_rate,
    rejected, requests, shed, skipped, stand_in, tier2_fraction, tier2_wait_p50_s, tier2_wait_p99_s, tpot_mean_s, tpot_p99_s,
    tpot_violation_rate, trace, ttft_mean_s, ttft_p50_s, ttft_p90_s, ttft_p95_s, ttft_p99_s, ttft_violation_rate, violation_rate,
    violation_rate_by_class, violation_rate_by_class.default, violation_rate_by_length, violation_rate_by_tenant, violation_rate_by_tenant.a,
    violation_rate_by_tenant.b, violations_by_cause, violations_by_cause.compound, violations_by_cause.infeasible, violations_by_cause.preemption,
    violations_by_cause.queue, violations_by_cause.rejected, violations_by_cause.restore, violations_by_cause.tpot, window_s]
  Result.provenance: [assumed_figures, dram_kv_tokens, guardband, hbm_kv_tokens, kv_bytes_per_token, nvme_kv_tokens, slo,
    slo.default, slo.default.tpot_s, slo.default.ttft_s, trace_format, trace_notes, trace_sha256, versions, versions.cascade,
    versions.numba, versions.numpy, versions.polars, versions.python, weights]
  Result.requests: {arrival_s: Float64, class: String, tenant: String, input_tokens: Int64, output_tokens: Int64, length_bin: String,
    ttft_slo_s: Float64, tpot_slo_s: Float64, instance: Int64, budget_s: Float64, ttft_s: Float64, tpot_s: Float64, max_token_gap_s: Float64,
    queue_s: Float64, restore_s: Float64, preempt_s: Float64, prefill_s: Float64, end_s: Float64, hbm_tokens: Int64, dram_tokens: Int64,
    nvme_tokens: Int64, planned_reuse_tokens: Int64, arrival_decodes: Int64, arrival_context_tokens: Int64, generated_tokens: Int64,
    preemptions: Int64, decode_preemptions: Int64, was_in_tier2: Boolean, shed: Boolean, warmup: Boolean, met_slo: Boolean,
    cause: String}
  Result.explain():
    attributes: [budget, chart, index, other, policy, request, served, setting, timeline]
  compare().table: [policy, trace, stand_in, requests, completed, rejected, shed, skipped, window_s, goodput_tokens_per_s,
    offered_tokens_per_s, violation_rate, ttft_violation_rate, tpot_violation_rate, ttft_p50_s, ttft_p90_s, ttft_p95_s, ttft_p99_s,
    tpot_p99_s, prefix_hit_rate, hbm_hit_rate, dram_hit_rate, nvme_hit_rate, tier2_fraction, tier2_wait_p50_s, tier2_wait_p99_s,
    preemptions, decode_preemptions, ttft_mean_s, tpot_mean_s, violation_rate_by_length, violation_rate_by_class, violations_by_cause,
    jain_index, jain_index_by_class, violation_rate_by_tenant, jain_index_by_tenant, engine_cpu_s]
  sweep(): [load, policy, trace, stand_in, requests, completed, rejected, shed, skipped, window_s, goodput_tokens_per_s, offered_tokens_per_s,
    violation_rate, ttft_violation_rate, tpot_violation_rate, ttft_p50_s, ttft_p90_s, ttft_p95_s, ttft_p99_s, tpot_p99_s,
    prefix_hit_rate, hbm_hit_rate, dram_hit_rate, nvme_hit_rate, tier2_fraction, tier2_wait_p50_s, tier2_wait_p99_s, preemptions,
    decode_preemptions, ttft_mean_s, tpot_mean_s, violation_rate_by_length.p0-p50, violation_rate_by_length.p50-p75, violation_rate_by_length.p75-p90,
    violation_rate_by_length.p90-p95, violation_rate_by_length.p95-p99, violation_rate_by_length.p99+, violation_rate_by_class.default,
    violations_by_cause.queue, violations_by_cause.restore, violations_by_cause.preemption, violations_by_cause.compound,
    violations_by_cause.infeasible, violations_by_cause.tpot, violations_by_cause.rejected, jain_index, jain_index_by_class,
    violation_rate_by_tenant.a, violation_rate_by_tenant.b, jain_index_by_tenant, engine_cpu_s, error]
  capacity():
    attributes: [find, provenance, runs, scenario, table, thresholds]
  validate():
    attributes: [chart, summary, table]
    save: {self: '0', folder: '1', (required): self folder}
  load_decisions(): [engine, time_s, event, tier, waited_s, budget_left_s, request_id, class, fallback, ttft_target_s, budget_s,
    estimate_s, restore_s, preempt_s, prefill_s, input_tokens, computed_tokens, in_dram_tokens, cached_tokens, limit_tokens,
    hbm_tokens, dram_tokens, nvme_tokens, recomputed_tokens, preemptions, was_in_tier2]
results:
  overloaded:
    fcfs: [1686378081, 1484221.1227995688]
    edf: [1992855399, 1430446.5468919491]
    sjf: [47892945, 1119292.9454642502]
    cascade: [2910964772, 1491161.4098215243]
    cascade-literal: [3165615506, 1418816.0989924683]
    edf-demote: [1650282510, 1149183.6487346007]
    shed: [1444281988, 1061920.1261104334]
    qoserve: [4034484164, 1083736.9671843327]
    vtc: [3189487191, 1575807.6091306184]
    cascade-plus: [331718932, 1117131.1170182428]
  short of memory:
    fcfs: [3676392867, 215495.6290969107]
    edf: [3538700530, 106825.53100068672]
    sjf: [1292583356, 63451.184116805525]
    cascade: [2422603248, 92949.7625897195]
    cascade-literal: [3134405239, 104560.08204659563]
    edf-demote: [2857213349, 110895.58528850629]
    shed: [333321408, 65133.890821551344]
    qoserve: [1901202962, 109589.83138634666]
    vtc: [8547034, 207520.14263551924]
    cascade-plus: [2337766209, 162514.6596017123]
  closed loop:
    fcfs: [3879225830, 351417.7925828901]
    edf: [3879225830, 351417.7925828901]
    sjf: [1063769047, 319861.0861354123]
    cascade: [3296590198, 293884.8570060537]
    cascade-literal: [3760898340, 353898.86930369545]
    edf-demote: [282043985, 372863.061356276]
    qoserve: [3091681419, 323587.158548285]
    vtc: [3879225830, 351417.7925828901]
    cascade-plus: [503851687, 265426.3433367628]
  mooncake:
    fcfs: [46119196, 1368732.8770574164]
    edf: [46119196, 1368732.8770574164]
    sjf: [205251605, 1126503.5491779868]
    cascade: [2916774262, 1380088.3621221017]
    cascade-literal: [2738382312, 1289950.6737870413]
    edf-demote: [2660831108, 1168074.4764061058]
    shed: [812796485, 1129478.7549305384]
    qoserve: [3462965902, 1099874.7941878727]
    vtc: [46119196, 1368732.8770574164]
    cascade-plus: [973082823, 1184120.1984714428]
