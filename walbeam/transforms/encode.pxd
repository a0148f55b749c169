cimport cython

from walbeam.protocol.arrays cimport start_array
from walbeam.protocol.buffer cimport Buffer, read_u32
from walbeam.protocol.tuples cimport skip_cell

cdef unsigned char _NULL, _UNCHANGED
cdef unsigned int _NULL_LENGTH
cdef bytes _COPY_HEADER, _ESCAPES


@cython.locals(length=Py_ssize_t)
cdef int put_binary(Buffer out, const unsigned char* data, Py_ssize_t cell) except -1
cdef Py_ssize_t likely_size(Py_ssize_t cells, Py_ssize_t payload_size) noexcept


@cython.final
cdef class ArrayWriter:
    cdef list columns

    @cython.locals(out=Buffer)
    cdef int add(self, Py_ssize_t column, const unsigned char* data, Py_ssize_t cell) except -1
    @cython.locals(out=Buffer)
    cdef bytes array(self, Py_ssize_t column)


@cython.final
cdef class CopyWriter:
    cdef Buffer out
    cdef bint binary

    @cython.locals(column=Py_ssize_t)
    cdef int add(self, const unsigned char* data, long long[::1] cells, Py_ssize_t width) except -1
    @cython.locals(
        out=Buffer, escapes=cython.p_const_uchar, start=Py_ssize_t, end=Py_ssize_t, at=Py_ssize_t, escape=cython.uchar
    )
    cdef int put_text(self, const unsigned char* data, Py_ssize_t cell) except -1
    cdef bytes finish(self)
