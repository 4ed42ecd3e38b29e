# The architectures that Cascade can model, by a config's model_type, with what transformers takes for a key that a
# config leaves out. Three keys are Cascade's own:
# - plain_mlp: two matrices in place of three.
# - norms_across_heads: queries and keys are normalised over all heads together, and so over all GPUs.
# - scaling_is_counted: max_position_embeddings already includes the rotary embedding's factor.
llama: &usual {}
aquila: *usual
baichuan: *usual
chatglm: *usual
deepseek: *usual
deepseek_v2: *usual
deepseek_v3: *usual
deepseek_v32: *usual
ernie4_5: {tie_word_embeddings: true}
exaone: *usual
exaone4: *usual
glm: *usual
glm4: *usual
glm4_moe: *usual
glm4_moe_lite: *usual
glm_moe_dsa: *usual
gpt_oss: *usual
granite: *usual
granitemoe: *usual
helium: *usual
hunyuan_v1_dense: *usual
internlm: *usual
internlm2: *usual
internlm3: *usual
kimi_k2: *usual
minimax_m2: {norms_across_heads: true}
ministral: *usual
ministral3: *usual
mistral: *usual
mixtral: *usual
olmo: *usual
olmo2: *usual
olmo3: *usual
olmoe: *usual
orion: *usual
phi3: *usual
phimoe: *usual
seed_oss: *usual
solar: *usual
stablelm: *usual
telechat2: *usual
xverse: *usual
yi: *usual

qwen2: &qwen {use_sliding_window: false}
mimo: *qwen
qwen2_5_vl: *qwen
qwen2_5_vl_text: *qwen
qwen2_moe: *qwen
qwen2_vl: *qwen
qwen2_vl_text: *qwen
qwen3: &qwen3 {<<: *qwen, head_dim: 128}
qwen3_moe: *qwen
qwen3_vl_moe_text: *qwen
qwen3_vl_text: *qwen3
qwen3_next: &gated_attention {attn_output_gate: true, head_dim: 256}
qwen3_5_moe_text: *gated_attention
qwen3_5_text: *gated_attention

cohere: &tied {tie_word_embeddings: true}
cohere2: {<<: *tied, sliding_window_pattern: 4}
minicpm: *tied
smollm3: *tied
gemma: &gemma {<<: *tied, head_dim: 256}
gemma2: {<<: *gemma, sliding_window: 4096, sliding_window_pattern: 2}
gemma3_text:
  <<: *gemma
  num_attention_heads: 8
  num_key_value_heads: 4
  vocab_size: 262208
  max_position_embeddings: 131072
  scaling_is_counted: true
  sliding_window: 4096
  sliding_window_pattern: 6
gemma4_text: {<<: *gemma, sliding_window_pattern: 6}

gpt_neox: &plain {plain_mlp: true}
gptj: *plain
nemotron: *plain
phi: *plain
gpt2: &plain_and_tied {<<: [*plain, *tied]}
bloom: *plain_and_tied
falcon: *plain_and_tied
gpt_bigcode: *plain_and_tied
opt: *plain_and_tied
starcoder2: *plain_and_tied
