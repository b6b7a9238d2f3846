"""The leak benchmark: how early, and how rightly, the forecast warns.

It drives the exporter's own code with whole nodes, drawn from a seed and sampled every 15 s. A
fatal one ends at 95%, or for a GPU when it is full. Each family is scored by a rule that was fitted
without it. The fit plays the seeds from 0 on, so score on later ones. `score` defines the measures,
and docs/measurements.md#warnings has the figures.
"""
