"""From the user's iterable to this rank's batches, on its device."""
