"""All that draftsmith knows of vLLM: what it serves, its command line, its server and its counters."""
