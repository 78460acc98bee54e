"""A conversation -> the tokens that vLLM would give the verifier."""
