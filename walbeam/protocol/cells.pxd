cimport cython

from walbeam.protocol.buffer cimport Buffer, read_u32, read_u64
from walbeam.protocol.tuples cimport ChangeParser, skip_cell

cdef unsigned char _BEGIN, _INSERT, _UPDATE, _DELETE, _TRUNCATE, _NEW, _NULL, _TEXT
cdef unsigned char _TAB, _NEWLINE, _BACKSLASH
cdef bytes _UNESCAPED


@cython.locals(data=cython.p_const_uchar, at=Py_ssize_t, end=Py_ssize_t, count=Py_ssize_t, kind=cython.uchar)
cpdef Py_ssize_t count_changes(bytes payload) except -1
cdef int _put_u64(Buffer out, unsigned long long value) except -1


@cython.final
cdef class Place:
    cdef public unsigned long long lsn, time, order
    cdef public unsigned int xid


@cython.final
cdef class Cells:
    cdef public Py_ssize_t width, rows
    cdef public Buffer facts, tags, ends
    cdef public list values
    cdef ChangeParser parser

    cpdef int start_row(self, unsigned char operation, unsigned char image, Place place) except -1
    cdef int add_change(self, const unsigned char* data, Py_ssize_t at, Py_ssize_t end, Place place) except -1
    @cython.locals(out=Buffer, following=Py_ssize_t)
    cdef int add_tuple(self, const unsigned char* data, unsigned char operation, Py_ssize_t at, Place place) except -1
    cpdef int add_empty(self, unsigned char operation, Place place) except -1
    @cython.locals(
        data=cython.p_const_uchar, unescaped=cython.p_const_uchar, at=Py_ssize_t, end=Py_ssize_t, start=Py_ssize_t,
        column=Py_ssize_t, tag=cython.uchar, out=Buffer,
    )
    cpdef int add_copy(self, bytes lines, unsigned char operation, Place place) except -1


@cython.locals(
    data=cython.p_const_uchar, at=Py_ssize_t, end=Py_ssize_t, following=Py_ssize_t, kind=cython.uchar, cells=Cells,
    number=Py_ssize_t,
)
cpdef int split(bytes payload, dict tables, Place place) except -1


@cython.final
cdef class NewColumn:
    cdef const unsigned char[::1] tags
    cdef const int[::1] offsets
    cdef bytes values
    cdef Py_ssize_t row

    @cython.locals(tag=cython.uchar, start=Py_ssize_t, length=Py_ssize_t)
    cdef int put_next(self, Buffer out) except -1


@cython.locals(
    data=cython.p_const_uchar, at=Py_ssize_t, end=Py_ssize_t, following=Py_ssize_t, kind=cython.uchar, out=Buffer,
    columns=list, column=NewColumn, start=Py_ssize_t, size=Py_ssize_t, cell=Py_ssize_t,
)
cpdef bytes splice(bytes payload, dict replacements)
