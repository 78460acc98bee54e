verifier:
  name: Qwen/Qwen3-VL-8B-Instruct
data:
  train:
    - {path: HuggingFaceH4/llava-instruct-mix-vsft, split: train, regenerate: true}
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, rows: 100000, regenerate: true}
  max_length: 8000 # five layers keep more for their backward pass than an Eagle3 head does
head:
  kind: dspark
train:
  tokens_per_update: 128000 # 16 packs, which 1, 2, 4, 8 or 16 GPUs share evenly
