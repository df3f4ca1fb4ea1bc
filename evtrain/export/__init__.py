"""Writing a model as its own library would, from a trainer or from a checkpoint."""
