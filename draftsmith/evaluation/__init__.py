"""`evaluate`: a head's acceptance and speed-up, measured in vLLM."""
