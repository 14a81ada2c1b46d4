"""seqpar beside DeepSpeed, one rank and the bare transport, interleaved in one run."""
