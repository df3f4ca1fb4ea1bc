"""Where a model's tensors live: layouts, shards, placement, buffers and casting."""
