import time

PATIENCE = 60  # seconds; only a failing test waits this long


def wait_for(condition, what=None, timeout=PATIENCE, interval=0.03):
    """BoundStatement `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what or condition}"
        time.sleep(interval)
    return result
