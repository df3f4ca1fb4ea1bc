"""One checkpoint format for every backend. docs/checkpoints.md describes it."""
