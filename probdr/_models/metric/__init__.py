"""Models that learn a distance from labels or pairs."""
