"""Plain torch modules whose attention is SDPA or nn.MultiheadAttention."""
