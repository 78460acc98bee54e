verifier:
  name: meta-llama/Llama-3.1-8B-Instruct # gated: accept its licence, then `hf auth login`
data:
  train:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, regenerate: true}
