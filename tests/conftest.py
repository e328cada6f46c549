import pytest
from hypothesis import settings

from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios

pytest.register_assert_rewrite("tests.e2e.checks")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def answers():
    """Stock SGLang's answers to the honest requests. Greedy and in float32, they are the same in every shape."""
    with Cluster("0.5.19", launcher=STOCK) as cluster:
        server = cluster.worker("ordinary")
        cluster.wait()
        return scenarios.honest_answers(server)
