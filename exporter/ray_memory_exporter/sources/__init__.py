"""One module for each outside thing that is read. None of them knows of Prometheus."""
