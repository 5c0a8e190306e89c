"""Multi-turn episodes: environments, tools, and the turns between them and the policy."""
