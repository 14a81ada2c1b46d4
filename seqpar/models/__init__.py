"""Splitting a model: find out what is safe, write a plan, apply it."""
