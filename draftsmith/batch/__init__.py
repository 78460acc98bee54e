"""What passes between the verifier and a head: packs of tokens and their states. It needs only torch."""
