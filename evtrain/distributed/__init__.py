"""The processes of a job: how they start, how they talk, and how they divide the work."""
