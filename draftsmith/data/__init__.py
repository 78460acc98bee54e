"""Rows -> conversations -> samples of tokens; their cache, their split, and the draft vocabulary."""
