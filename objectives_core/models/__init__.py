"""Loading models, and running them fast and exactly."""
