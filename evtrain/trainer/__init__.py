"""The trainer, which puts the loop's parts and the user's packs together."""
