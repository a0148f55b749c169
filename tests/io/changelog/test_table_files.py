import gc
import shutil

import pytest

from walbeam.errors import WalbeamError
from walbeam.io.arrow.images import COPY
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.table_files import TableFiles
from walbeam.protocol.cells import Place
from walbeam.protocol.messages import Column, Relation

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def half_written(directory):
    directory.create("walbeam")
    files = TableFiles(directory, Relation(1, "public", "t", "d", (Column("id", 23, -1, True),)))
    files.cells.add_copy(b"1\n", COPY, Place())
    files.flush()
    return files


def test_a_discarded_file_leaves_nothing_and_prints_nothing(tmp_path):
    directory = LogDirectory(str(tmp_path))
    half_written(directory).discard()
    gc.collect()
    assert not list(directory.staging.iterdir())


def test_a_file_that_cannot_be_finished_gives_one_clear_error(tmp_path):
    directory = LogDirectory(str(tmp_path))
    files = half_written(directory)
    shutil.rmtree(directory.staging)
    with pytest.raises(WalbeamError, match="Cannot write the change log"), directory.writing():
        files.finish()
    del files
    gc.collect()
