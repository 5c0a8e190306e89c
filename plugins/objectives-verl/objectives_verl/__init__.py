"""Policy-gradient objectives inside verl. `plugin` is verl's entry point, and `hooks` is ours."""
