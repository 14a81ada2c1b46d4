"""Pure integer functions: which tokens and heads go to which rank, and which tiles of a mask hold work."""
