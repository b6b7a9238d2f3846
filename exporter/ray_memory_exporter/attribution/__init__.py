"""Readings in, who-holds-what out. Nothing here reads a file or a clock."""
