"""The frozen verifier: its config and files, its answers, and the sources of its states."""
