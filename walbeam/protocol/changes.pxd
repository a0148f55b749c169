cimport cython

from walbeam.protocol.buffer cimport read_u32, read_u64
from walbeam.protocol.tuples cimport ChangeParser, skip_cell

cdef unsigned char _NULL_TAG, _UNCHANGED_TAG, _BEGIN, _SAVEPOINT


@cython.locals(following=Py_ssize_t)
cdef Py_ssize_t _frame_end(bytes payload, Py_ssize_t start) except -1
@cython.locals(at=Py_ssize_t, following=Py_ssize_t, offsets=list, lsns=list)
cpdef tuple transaction_starts(bytes payload)
@cython.locals(following=Py_ssize_t, kind=cython.uchar, parser=ChangeParser)
cdef object _read_frame(bytes payload, dict tables, dict parsers, Py_ssize_t at)
@cython.locals(following=Py_ssize_t, tag=cython.uchar, row=list, _=Py_ssize_t)
cdef list _row(bytes payload, Py_ssize_t at, Py_ssize_t width)
