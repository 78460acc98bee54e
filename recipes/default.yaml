# For any verifier: `draftsmith train verifier.name=...` uses this recipe.
data:
  train:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, regenerate: true}
