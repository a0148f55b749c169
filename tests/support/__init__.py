"""Helpers for tests against real servers. The fixtures that hand them out are in tests/conftest.py."""

from tests.support.command import Result, Running, Walbeam
from tests.support.database import Database
from tests.support.pair import Pair
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

__all__ = ["Database", "Pair", "Proxy", "Result", "Running", "Walbeam", "wait_for"]
