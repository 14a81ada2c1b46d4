"""Comparing a model on several ranks with the same model on one."""
