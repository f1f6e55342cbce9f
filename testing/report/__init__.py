"""A failing run, in words."""
