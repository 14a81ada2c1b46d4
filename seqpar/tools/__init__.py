"""The work behind `seqpar check`, `seqpar plan` and `seqpar bench`."""
