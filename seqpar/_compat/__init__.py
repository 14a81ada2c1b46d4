"""The private names of other libraries, a file for each, so that an upgrade has one place to check."""
