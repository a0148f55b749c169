"""The `walbeam` command, with Beam loaded before it connects, so that a clock that starts there leaves loading out."""

import walbeam.pipelines.graphs
import walbeam.runners.epochs  # noqa: F401
from walbeam.cli import main

if __name__ == "__main__":
    main()
