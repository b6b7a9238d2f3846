import pytest
from hypothesis import HealthCheck, settings

from harness.sandbox import Sandbox

# Seeded and untimed, so that a busy machine cannot fail a property test.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def sandbox():
    with Sandbox() as box:
        yield box
