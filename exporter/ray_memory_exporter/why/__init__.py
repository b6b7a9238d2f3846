"""One look at a process that grows: record it, find what grew, and put that into words."""
