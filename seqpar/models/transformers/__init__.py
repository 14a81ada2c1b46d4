"""Hugging Face models. Importing anything below this package imports transformers."""
