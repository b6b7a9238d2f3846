"""The rule's numbers. `python -m benchmarks.leaks fit` writes this file."""

from ray_memory_exporter.forecast.rule import Rule, Signs

RULE = Rule(
    short_reach=1.38,
    long_reach=3.62,
    call_reach=2.16,
    trust=2.54,
    weights=Signs(
        familiar=1.83,
        repeated=3.64,
        sudden=2.98,
        lumpy=11.76,
        fading=5.09,
        unsteady=0.65,
        shared=3.25,
        first_call=2.83,
        loading_together=2.63,
        loading_classes=10.51,
        loading_gpu=5.72,
    ),
    earliest=0.37,
    latest=0.64,
)
