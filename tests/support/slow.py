import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("WALBEAM_TEST_SLOW"), reason="set WALBEAM_TEST_SLOW=1 to run it")
