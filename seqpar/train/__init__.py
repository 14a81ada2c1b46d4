"""Training a causal language model from a YAML description."""
