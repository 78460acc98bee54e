"""A row -> the tokens and pixels that vLLM would build for it."""
