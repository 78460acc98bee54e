"""The job's set-up, the loop, one update, validation and ranks. `train.py` has them in order."""
