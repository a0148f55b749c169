import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_each_test_that_the_compatibility_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (TESTS.parent / "docs" / "compatibility.md").read_text()))
    defined = {name for path in TESTS.rglob("test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert named
    assert not named - defined
