from argparse import ArgumentTypeError

import pytest

from ray_memory_exporter.support.units import parse_duration, parse_rate, parse_size

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (parse_size, ["2GiB", " 2 gib ", "2Gi", "2G", "2048MiB", "2.0g", "2147483648"], 2 * GIB),
        (parse_size, ["2GB", "2000 mb", ".002TB"], 2e9),
        (parse_rate, ["30MiB/min", "30 mib / m", "0.5M/s", "1800MiB/hour", "5MiB/10s"], MIB / 2),
        (parse_rate, ["0MiB/min"], 0),
        (parse_duration, ["5400", "5400s", "90m", "90 min", "1.5H"], 5400),
    ],
)
def test_the_usual_spellings_agree(parse, texts, value):
    assert [parse(text) for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (
            parse_size,
            ["", "64", "0GiB", "-1GiB", "GiB", "2 gigs", "1,5GiB", "nan", "9" * 400 + "G"],
        ),
        (parse_rate, ["30MiB", "30/min", "30MiB/", "30MiB/0s", "30MiB/week", "/min", "1G/h/h"]),
        (parse_duration, ["", "-5", "5 fortnights", "inf", "m"]),
    ],
)
def test_anything_else_is_refused_with_an_example(parse, texts):
    for text in texts:
        with pytest.raises(ArgumentTypeError, match="such as"):
            parse(text)
