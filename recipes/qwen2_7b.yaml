verifier:
  name: Qwen/Qwen2-7B-Instruct
data:
  train:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, regenerate: true}
