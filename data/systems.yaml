# The importer's input: each shipped profile's system in NVIDIA's AIConfigurator, and the figures that
# AIConfigurator lacks. After a change, run `make profiles` to rebuild hardware/.
gb200:
  system: gb200
  rack_from: gb200
  all_reduce_from: {8: gb300/comm/vllm/0.27.0}
  figures:
    dram_gb: {value: 864, kind: spec, source: "Azure ND GB200 v6"}
    dram_gb_per_s_per_gpu: &on_c2c
      {value: 225, kind: spec, source: "NVLink-C2C: 900 GB/s both ways together, for one Grace and its two GPUs"}
gb300:
  system: gb300
  rack_from: gb200
  all_reduce_from: {8: gb300/comm/vllm/0.27.0, 16: gb300/comm/vllm/0.27.0}
  figures:
    dram_gb: {value: 864, kind: assumed, source: "the same Grace CPUs as in a GB200 node"}
    dram_gb_per_s_per_gpu: *on_c2c
b300:
  system: b300_sxm
  figures:
    dram_gb_per_s_per_gpu: {value: 64, kind: assumed, source: "the GPU has PCIe Gen6, but its usual hosts have Gen5"}
b200:
  system: b200_sxm
  figures: &on_pcie
    dram_gb_per_s_per_gpu: {value: 64, kind: spec, source: "PCIe Gen5 x16, one way"}
h200:
  system: h200_sxm
  figures: *on_pcie
h100:
  system: h100_sxm
  figures: *on_pcie
a100:
  system: a100_sxm
  attention_from: l40s  # which runs the same Triton kernels
l40s:
  system: l40s
