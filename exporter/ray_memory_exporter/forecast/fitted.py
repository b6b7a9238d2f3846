"""The rule's numbers. `python -m benchmarks.leaks fit` writes this file."""

from ray_memory_exporter.forecast.rule import Rule, Signs

RULE = Rule(
    short_reach=1.25,
    long_reach=4.68,
    trust=2.29,
    weights=Signs(
        familiar=1.7,
        repeated=4.26,
        sudden=4.83,
        lumpy=7.02,
        fading=2.65,
        unsteady=1.55,
        loading_briefly=1.17,
        loading_together=2.57,
        loading_classes=6.31,
        loading_gpu=5.76,
    ),
    earliest=0.44,
    latest=0.75,
)
