import pytest
from hypothesis import HealthCheck, settings

from featurestore.compute.resources import Resources

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def resources(tmp_path):
    with Resources(tmp_path, threads=2, memory_limit=10**9) as opened:
        yield opened
