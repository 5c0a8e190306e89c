"""The loop, and what surrounds a run."""
