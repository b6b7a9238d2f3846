import pytest

from harness.guarded_node import identity
from ray_memory_exporter.forecast.blame import blame

ENVS = [identity(pid, "Env") for pid in range(6)]
DRIVER, ENV = identity(9, "train.py", "driver"), ENVS[0].group


def envs(*gains):
    return dict(zip(ENVS, (*gains, 0, 0, 0, 0, 0, 0), strict=False))


@pytest.mark.parametrize(
    ("gains", "named"),
    [
        pytest.param(envs(), [], id="nothing grew"),
        pytest.param(envs(10, 1), ENVS[:1], id="one stands out"),
        pytest.param(envs(9, 10, 8), [ENVS[1], ENVS[0], ENVS[2]], id="three of six"),
        pytest.param(envs(9, 10, 8, 9), [ENV], id="four of six"),
        pytest.param({ENVS[0]: 5, ENVS[1]: 5}, [ENV], id="both of two"),
        pytest.param(envs(1) | {ENV: 10}, [ENV], id="members pile up"),
        pytest.param(envs(6) | {DRIVER: 10}, [DRIVER, ENVS[0]], id="two classes"),
        pytest.param(envs(10) | {DRIVER: 4}, ENVS[:1], id="a slower class"),
        pytest.param({identity(n, f"Stage{n}"): 1 for n in range(9)}, [], id="everyone a little"),
    ],
)
def test_those_who_took_most_are_named(gains, named):
    assert list(blame(gains).culprits) == named


def test_nobody_is_named_for_a_small_part_of_the_total():
    assert blame(envs(10), total=100).main is None


def test_a_named_group_still_tells_which_of_its_processes_grew():
    blamed = blame(envs(9, 10, 8, 9))
    assert (next(iter(blamed.growers)), len(blamed.growers)) == (ENVS[1], 4)
    assert blamed.includes(ENVS[5]) and not blamed.includes(DRIVER)
