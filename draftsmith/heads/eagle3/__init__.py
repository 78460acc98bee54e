"""The Eagle3 head: its shape, its model and its first weights."""
