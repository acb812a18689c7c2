"""Element-wise work and reductions, with a block of threads for a task."""
