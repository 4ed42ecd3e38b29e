# The Hugging Face ids that work offline: the figures that Cascade reads from each one's config.json, under its keys.
# Where a config lists its layers one by one, the pattern stands for the list.
meta-llama/Llama-3.1-8B: &llama
  {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
meta-llama/Llama-3.1-8B-Instruct: *llama
meta-llama/Meta-Llama-3.1-8B: *llama
meta-llama/Meta-Llama-3.1-8B-Instruct: *llama
meta-llama/Llama-3.1-70B: &llama_70b
  {<<: *llama, num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 28672, num_attention_heads: 64}
meta-llama/Llama-3.1-70B-Instruct: *llama_70b
meta-llama/Llama-3.3-70B-Instruct: *llama_70b
meta-llama/Meta-Llama-3.1-70B: *llama_70b
meta-llama/Meta-Llama-3.1-70B-Instruct: *llama_70b
meta-llama/Llama-3.1-405B: &llama_405b
  {<<: *llama, num_hidden_layers: 126, hidden_size: 16384, intermediate_size: 53248, num_attention_heads: 128}
meta-llama/Llama-3.1-405B-Instruct: *llama_405b
meta-llama/Meta-Llama-3.1-405B: *llama_405b
meta-llama/Meta-Llama-3-8B: &meta-llama-3-8b {<<: *llama, max_position_embeddings: 8192}
meta-llama/Meta-Llama-3-8B-Instruct: *meta-llama-3-8b
meta-llama/Meta-Llama-3-70B: &meta-llama-3-70b {<<: *llama_70b, max_position_embeddings: 8192}
meta-llama/Meta-Llama-3-70B-Instruct: *meta-llama-3-70b
meta-llama/Llama-3.2-1B: &llama-3_2-1b
  {<<: *llama, num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 8192, tie_word_embeddings: true}
meta-llama/Llama-3.2-1B-Instruct: *llama-3_2-1b
meta-llama/Llama-3.2-3B: &llama-3_2-3b
  {<<: *llama, num_hidden_layers: 28, hidden_size: 3072, intermediate_size: 8192, num_attention_heads: 24,
   tie_word_embeddings: true}
meta-llama/Llama-3.2-3B-Instruct: *llama-3_2-3b
nvidia/Llama-3.1-70B-Instruct-FP8: &llama-3_1-70b-instruct-fp8
  {<<: *llama_70b, quantization_config: {quant_algo: FP8, kv_cache_quant_algo: FP8}}
nvidia/Llama-3.3-70B-Instruct-FP8: *llama-3_1-70b-instruct-fp8

mistralai/Mixtral-8x7B-v0.1: &mixtral
  {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 32000, max_position_embeddings: 32768, num_local_experts: 8,
   num_experts_per_tok: 2}
mistralai/Mixtral-8x7B-Instruct-v0.1: *mixtral
mistralai/Mixtral-8x22B-v0.1: &mixtral_22b
  {<<: *mixtral, num_hidden_layers: 56, hidden_size: 6144, intermediate_size: 16384, num_attention_heads: 48,
   max_position_embeddings: 65536}
mistralai/Mixtral-8x22B-Instruct-v0.1: {<<: *mixtral_22b, vocab_size: 32768}

Qwen/Qwen3-8B: &qwen3
  {model_type: qwen3, num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288, num_attention_heads: 32,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960}
Qwen/Qwen3-0.6B:
  {<<: *qwen3, num_hidden_layers: 28, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16,
   tie_word_embeddings: true}
Qwen/Qwen3-1.7B:
  {<<: *qwen3, num_hidden_layers: 28, hidden_size: 2048, intermediate_size: 6144, num_attention_heads: 16,
   tie_word_embeddings: true}
Qwen/Qwen3-4B: {<<: *qwen3, hidden_size: 2560, intermediate_size: 9728, tie_word_embeddings: true}
Qwen/Qwen3-14B:
  {<<: *qwen3, num_hidden_layers: 40, hidden_size: 5120, intermediate_size: 17408, num_attention_heads: 40}
Qwen/Qwen3-32B: &qwen3_32b
  {<<: *qwen3, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600, num_attention_heads: 64}
Qwen/Qwen3-32B-FP8: {<<: *qwen3_32b, quantization_config: &fp8 {quant_method: fp8, weight_block_size: [128, 128]}}
Qwen/Qwen3-30B-A3B: &qwen3_30b
  {<<: *qwen3, model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_key_value_heads: 4,
   num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
Qwen/Qwen3-30B-A3B-FP8: {<<: *qwen3_30b, quantization_config: *fp8}
Qwen/Qwen3-30B-A3B-Instruct-2507: &qwen3-30b-a3b-instruct-2507 {<<: *qwen3_30b, max_position_embeddings: 262144}
Qwen/Qwen3-Coder-30B-A3B-Instruct: *qwen3-30b-a3b-instruct-2507
Qwen/Qwen3-235B-A22B: &qwen3_235b
  {<<: *qwen3_30b, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64, moe_intermediate_size: 1536}
Qwen/Qwen3-235B-A22B-FP8: {<<: *qwen3_235b, quantization_config: *fp8}
nvidia/Qwen3-235B-A22B-NVFP4: {<<: *qwen3_235b, quantization_config: {quant_algo: NVFP4, kv_cache_quant_algo: FP8}}
Qwen/Qwen3-235B-A22B-Instruct-2507: &qwen3_2507 {<<: *qwen3_235b, max_position_embeddings: 262144}
Qwen/Qwen3-235B-A22B-Thinking-2507: *qwen3_2507
Qwen/Qwen3-235B-A22B-Instruct-2507-FP8: {<<: *qwen3_2507, quantization_config: *fp8}
Qwen/Qwen3-Coder-480B-A35B-Instruct: &qwen3_coder
  {<<: *qwen3_2507, num_hidden_layers: 62, hidden_size: 6144, num_attention_heads: 96, num_key_value_heads: 8,
   num_experts: 160, moe_intermediate_size: 2560}
Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8: {<<: *qwen3_coder, quantization_config: *fp8}

Qwen/Qwen3.5-27B: &qwen3_5
  {model_type: qwen3_5_text, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 17408,
   num_attention_heads: 24, num_key_value_heads: 4, vocab_size: 248320, max_position_embeddings: 262144,
   full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 48, linear_key_head_dim: 128,
   linear_value_head_dim: 128, linear_conv_kernel_dim: 4, mamba_ssm_dtype: float32}
Qwen/Qwen3.5-35B-A3B: &qwen3_5_35b
  {<<: *qwen3_5, model_type: qwen3_5_moe_text, num_hidden_layers: 40, hidden_size: 2048, num_attention_heads: 16,
   num_key_value_heads: 2, linear_num_value_heads: 32, num_experts: 256, num_experts_per_tok: 8,
   moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
Qwen/Qwen3.5-122B-A10B: &qwen3_5_122b
  {<<: *qwen3_5_35b, num_hidden_layers: 48, hidden_size: 3072, num_attention_heads: 32, linear_num_value_heads: 64,
   moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024}
Qwen/Qwen3.5-397B-A17B: &qwen3_5_397b
  {<<: *qwen3_5_122b, num_hidden_layers: 60, hidden_size: 4096, num_experts: 512, num_experts_per_tok: 10}
nvidia/Qwen3.5-397B-A17B-NVFP4:
  {<<: *qwen3_5_397b,
   quantization_config: {quant_algo: NVFP4, kv_cache_quant_algo: FP8, ignore: [self_attn, linear_attn, shared_expert]}}
Qwen/Qwen3-Next-80B-A3B-Instruct:
  {<<: *qwen3_5_35b, model_type: qwen3_next, num_hidden_layers: 48, vocab_size: 151936, num_experts: 512,
   num_experts_per_tok: 10, mamba_ssm_dtype: null}

deepseek-ai/DeepSeek-V3: &deepseek
  {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, intermediate_size: 18432,
   num_attention_heads: 128, vocab_size: 129280, max_position_embeddings: 163840, q_lora_rank: 1536,
   kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, first_k_dense_replace: 3,
   n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048,
   quantization_config: *fp8}
deepseek-ai/DeepSeek-V3-0324: *deepseek
deepseek-ai/DeepSeek-V3.1: *deepseek
deepseek-ai/DeepSeek-R1: *deepseek
deepseek-ai/DeepSeek-R1-0528: *deepseek
nvidia/DeepSeek-V3.1-NVFP4:
  {<<: *deepseek, quantization_config: &nvfp4 {quant_algo: NVFP4, kv_cache_quant_algo: FP8, ignore: [self_attn]}}
deepseek-ai/DeepSeek-V3.2:
  {<<: *deepseek, model_type: deepseek_v32, index_topk: 2048, index_n_heads: 64, index_head_dim: 128}
moonshotai/Kimi-K2-Instruct: &kimi
  {<<: *deepseek, model_type: kimi_k2, num_attention_heads: 64, vocab_size: 163840, max_position_embeddings: 131072,
   first_k_dense_replace: 1, n_routed_experts: 384}
moonshotai/Kimi-K2-Base: *kimi
moonshotai/Kimi-K2.5: &kimi_2_5
  {<<: *kimi, max_position_embeddings: 262144,
   quantization_config: {quant_method: compressed-tensors, format: pack-quantized, ignore: [self_attn, shared_experts, mlp.down_proj]}}
nvidia/Kimi-K2.5-NVFP4: {<<: *kimi_2_5, quantization_config: *nvfp4}

zai-org/GLM-4.5: &glm
  {model_type: glm4_moe, num_hidden_layers: 92, hidden_size: 5120, intermediate_size: 12288, num_attention_heads: 96,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151552, max_position_embeddings: 131072,
   first_k_dense_replace: 3, n_routed_experts: 160, n_shared_experts: 1, num_experts_per_tok: 8,
   moe_intermediate_size: 1536}
zai-org/GLM-4.5-Air:
  {<<: *glm, num_hidden_layers: 46, hidden_size: 4096, intermediate_size: 10944, first_k_dense_replace: 1,
   n_routed_experts: 128, moe_intermediate_size: 1408}
zai-org/GLM-4.6: &glm-4_6 {<<: *glm, max_position_embeddings: 202752}
zai-org/GLM-4.7: *glm-4_6
zai-org/GLM-5: &glm_5
  {<<: *deepseek, model_type: glm_moe_dsa, num_hidden_layers: 78, hidden_size: 6144, intermediate_size: 12288,
   num_attention_heads: 64, vocab_size: 154880, max_position_embeddings: 202752, q_lora_rank: 2048,
   qk_nope_head_dim: 192, v_head_dim: 256, index_topk: 2048, index_n_heads: 32, index_head_dim: 128,
   quantization_config: null}
zai-org/GLM-5.1: *glm_5
zai-org/GLM-5-FP8: &glm-5-fp8 {<<: *glm_5, quantization_config: *fp8}
zai-org/GLM-5.1-FP8: *glm-5-fp8
zai-org/GLM-5.2: &glm_5_2 {<<: *glm_5, max_position_embeddings: 1048576, index_topk_freq: 4, index_skip_topk_offset: 3}
zai-org/GLM-5.3: *glm_5_2
zai-org/GLM-5.2-FP8: &glm-5_2-fp8 {<<: *glm_5_2, quantization_config: *fp8}
zai-org/GLM-5.3-FP8: *glm-5_2-fp8

MiniMaxAI/MiniMax-M2.5: &minimax
  {model_type: minimax_m2, num_hidden_layers: 62, hidden_size: 3072, intermediate_size: 1536, num_attention_heads: 48,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 200064, max_position_embeddings: 196608, num_local_experts: 256,
   num_experts_per_tok: 8, quantization_config: *fp8}
MiniMaxAI/MiniMax-M2: *minimax
MiniMaxAI/MiniMax-M2.1: *minimax
MiniMaxAI/MiniMax-M2.7: {<<: *minimax, max_position_embeddings: 204800}
nvidia/MiniMax-M2.5-NVFP4: {<<: *minimax, quantization_config: *nvfp4}

openai/gpt-oss-120b: &gpt_oss
  {model_type: gpt_oss, num_hidden_layers: 36, hidden_size: 2880, intermediate_size: 2880, num_attention_heads: 64,
   num_key_value_heads: 8, head_dim: 64, vocab_size: 201088, max_position_embeddings: 131072, sliding_window: 128,
   sliding_window_pattern: 2, num_local_experts: 128, num_experts_per_tok: 4,
   quantization_config: {quant_method: mxfp4, modules_to_not_convert: [self_attn]}}
openai/gpt-oss-20b: {<<: *gpt_oss, num_hidden_layers: 24, num_local_experts: 32}

google/gemma-2-9b: &gemma_2
  {model_type: gemma2, num_hidden_layers: 42, hidden_size: 3584, intermediate_size: 14336, num_attention_heads: 16,
   num_key_value_heads: 8, vocab_size: 256000, max_position_embeddings: 8192}
google/gemma-2-9b-it: *gemma_2
google/gemma-2-27b: &gemma-2-27b
  {<<: *gemma_2, num_hidden_layers: 46, hidden_size: 4608, intermediate_size: 36864, num_attention_heads: 32,
   num_key_value_heads: 16, head_dim: 128}
google/gemma-2-27b-it: *gemma-2-27b
google/gemma-3-4b-it: &gemma_3
  {model_type: gemma3_text, num_hidden_layers: 34, hidden_size: 2560, intermediate_size: 10240, sliding_window: 1024}
google/gemma-3-12b-it:
  {<<: *gemma_3, num_hidden_layers: 48, hidden_size: 3840, intermediate_size: 15360, num_attention_heads: 16,
   num_key_value_heads: 8}
google/gemma-3-27b-it:
  {<<: *gemma_3, num_hidden_layers: 62, hidden_size: 5376, intermediate_size: 21504, num_attention_heads: 32,
   num_key_value_heads: 16, head_dim: 128}
google/gemma-4-31B: &gemma_4
  {model_type: gemma4_text, num_hidden_layers: 60, hidden_size: 5376, intermediate_size: 21504,
   num_attention_heads: 32, num_key_value_heads: 16, vocab_size: 262144, max_position_embeddings: 262144,
   sliding_window: 1024, global_head_dim: 512, num_global_key_value_heads: 4}
google/gemma-4-31B-it: *gemma_4
google/gemma-4-26B-A4B: &gemma-4-26b-a4b
  {<<: *gemma_4, num_hidden_layers: 30, hidden_size: 2816, intermediate_size: 2112, num_attention_heads: 16,
   num_key_value_heads: 8, num_global_key_value_heads: 2, enable_moe_block: true, num_experts: 128, top_k_experts: 8,
   moe_intermediate_size: 704}
google/gemma-4-26B-A4B-it: *gemma-4-26b-a4b
