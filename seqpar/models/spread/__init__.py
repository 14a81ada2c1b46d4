"""Models that join, slice or reshape their sequences: their tensors keep the whole shape and hold a shard."""
