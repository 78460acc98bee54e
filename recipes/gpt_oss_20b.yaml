verifier:
  name: openai/gpt-oss-20b # its MXFP4 experts are dequantized, to about 42 GB
data:
  # gpt-oss always reasons, and UltraChat has no reasoning. For a head that drafts it, run `draftsmith regenerate` first.
  train:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  max_length: 16000
train:
  tokens_per_update: 128000 # 8 packs, which 1, 2, 4 or 8 GPUs share evenly
