"""What a run will cost: the dry run and the probe."""
