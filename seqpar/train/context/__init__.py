"""Measuring what a model makes of a long context: its loss by position, and whether it finds a needle."""
