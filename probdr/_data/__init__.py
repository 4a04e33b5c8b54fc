"""The host boundary: whatever needs a look at the values happens here, once."""
