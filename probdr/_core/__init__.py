"""What every model stands on: pytrees, compilation, loops, statuses and limits."""
