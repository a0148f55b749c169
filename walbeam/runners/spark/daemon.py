"""PySpark's worker daemon for a local Spark, with Beam loaded once and not in every worker that it forks."""

import gc
import importlib
import sys

if __name__ == "__main__":
    # Spark puts a zipped PySpark first, which is compiled again at each start. An installed one is not.
    sys.path.sort(key=lambda entry: entry.endswith((".zip", ".jar")))
    importlib.import_module("pyspark.worker")
    importlib.import_module("walbeam.runners.spark.task")
    gc.freeze()
    importlib.import_module("pyspark.daemon").manager()
