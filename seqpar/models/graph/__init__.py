"""Sequence parallelism for unmodified models: capture a graph, follow the sequence through it, and rewrite it."""
