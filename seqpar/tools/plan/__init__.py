"""Which settings fit a model and a length on some devices, found with no device and no weights."""
