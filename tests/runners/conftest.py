import pytest

from walbeam.runners import open_engine


@pytest.fixture(scope="package")
def spark():
    with open_engine("spark") as engine:
        yield engine


@pytest.fixture(scope="package")
def direct():
    with open_engine("direct") as engine:
        yield engine


@pytest.fixture(scope="package", params=["direct", "spark"])
def engine(request):
    """Runs the test on each engine."""
    return request.getfixturevalue(request.param)
