"""A recipe -> a trained head. `run` builds the parts, and `trainer` is the loop."""
