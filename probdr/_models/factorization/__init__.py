"""Models of tables that are mostly empty."""
