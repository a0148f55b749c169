import pytest

from walbeam.io.sandbox import Server


@pytest.fixture(scope="package")
def tracking_server():
    """A target that knows which origin wrote each row."""
    with Server({"fsync": "off", "track_commit_timestamp": "on", "logical_decoding_work_mem": "64kB"}) as server:
        yield server


@pytest.fixture
def tracking_pair(make_pair, tracking_server):
    return make_pair(target=tracking_server)
