"""A view reads the snapshot and the outlook, and estimates nothing."""
