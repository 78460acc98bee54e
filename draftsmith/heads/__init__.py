"""The draft heads, with the layers, the attention and the loss that they share. They need only torch."""
