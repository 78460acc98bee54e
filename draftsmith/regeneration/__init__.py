"""`regenerate`: the verifier writes the data's answers."""
