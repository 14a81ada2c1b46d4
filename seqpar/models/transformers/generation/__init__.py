"""Generating with the prompt prefilled split, and with a share of the cache on each rank."""
