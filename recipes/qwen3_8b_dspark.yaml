verifier:
  name: Qwen/Qwen3-8B
data:
  train:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, regenerate: true}
  max_length: 8000 # five layers keep more for their backward pass than an Eagle3 head does
  chat_template_kwargs:
    enable_thinking: false # turn it on if you serve with thinking
head:
  kind: dspark
train:
  tokens_per_update: 128000 # 16 packs, which 1, 2, 4, 8 or 16 GPUs share evenly
