"""Fit, step, window, evaluation and metrics, and saving and restoring them."""
