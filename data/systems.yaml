# The importer's input: each shipped profile's system in NVIDIA's AIConfigurator, and the figures that
# AIConfigurator lacks. After a change, run `make profiles` to rebuild hardware/.
gb200:
  system: gb200
  all_reduce_from: {8: gb300/comm/vllm/0.27.0}
  figures:
    <<: &everywhere
      hbm_usable_fraction: {value: 0.9, kind: assumed, source: "the customary gpu_memory_utilization of vLLM"}
      nvme_gb: {value: 15360, kind: assumed, source: "four 3.84 TB drives a node"}
      nvme_gb_per_s: {value: 12, kind: assumed, source: "no public measurement through LMCache was found"}
      dram_overhead_s: {value: 0.0001, kind: assumed, source: "launching a batch of copies"}
      nvme_overhead_s: {value: 0.001, kind: assumed, source: "opening and submitting a batch of reads"}
      remote_overhead_s: {value: 0.0005, kind: assumed, source: "one round trip to the holding node"}
    dram_gb: {value: 864, kind: spec, source: "Azure ND GB200 v6"}
    dram_gb_per_s_per_gpu:
      {value: 225, kind: spec, source: "NVLink-C2C: 900 GB/s both ways together, for one Grace and its two GPUs"}
b200:
  system: b200_sxm
  figures: &eight_gpu_node
    <<: *everywhere
    dram_gb: {value: 2000, kind: assumed, source: "a usual eight-GPU server"}
    dram_gb_per_s_per_gpu: {value: 64, kind: spec, source: "PCIe Gen5 x16, one way"}
h200:
  system: h200_sxm
  figures: *eight_gpu_node
h100:
  system: h100_sxm
  figures: *eight_gpu_node
