"""The small real Ray job that `demo` runs."""
