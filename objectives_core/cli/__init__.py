"""The `objectives` command."""
