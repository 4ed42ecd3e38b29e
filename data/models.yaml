# Shapes from each model's config.json on Hugging Face. qwen2.5-72b-mha is the paper's variant:
# Qwen2.5-72B with as many KV heads as query heads.
qwen2.5-72b-mha: {layers: 80, hidden: 8192, intermediate: 29568, heads: 64, kv_heads: 64, head_dim: 128, vocabulary: 152064}
qwen2.5-72b: {layers: 80, hidden: 8192, intermediate: 29568, heads: 64, kv_heads: 8, head_dim: 128, vocabulary: 152064}
llama3-70b: {layers: 80, hidden: 8192, intermediate: 28672, heads: 64, kv_heads: 8, head_dim: 128, vocabulary: 128256}
llama3-405b: {layers: 126, hidden: 16384, intermediate: 53248, heads: 128, kv_heads: 8, head_dim: 128, vocabulary: 128256}
llama3.1-8b: {layers: 32, hidden: 4096, intermediate: 14336, heads: 32, kv_heads: 8, head_dim: 128, vocabulary: 128256}
qwen3-32b: {layers: 64, hidden: 5120, intermediate: 25600, heads: 64, kv_heads: 8, head_dim: 128, vocabulary: 151936}
