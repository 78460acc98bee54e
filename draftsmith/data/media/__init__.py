"""Images and video: where they lie, how they are read, and the verifier's processor."""
