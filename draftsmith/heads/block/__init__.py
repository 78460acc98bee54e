"""Block heads, DSpark and DFlash, which make all drafts of a round in one pass."""
