"""What is particular to the transformers of diffusers."""
