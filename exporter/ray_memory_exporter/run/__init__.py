"""`run`: a job under a watcher of its own, and the report that the run leaves."""
