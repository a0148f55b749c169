cimport cython

from walbeam.protocol.buffer cimport read_u32

cdef unsigned char _INSERT, _DELETE, _NEW, _KEY, _OLD, _NULL, _UNCHANGED, _TEXT, _BINARY


@cython.locals(tag=cython.uchar)
cdef Py_ssize_t skip_cell(const unsigned char* data, Py_ssize_t at) noexcept


@cython.final
cdef class ChangeParser:
    cdef Py_ssize_t width, old_at, new_at
    cdef unsigned char value_tag
    cdef long long[::1] old_cells, new_cells

    @cython.locals(kind=cython.uchar)
    cdef int parse(self, const unsigned char* data, Py_ssize_t at, Py_ssize_t end) except -1
    @cython.locals(column=Py_ssize_t, tag=cython.uchar)
    cdef Py_ssize_t parse_tuple(self, const unsigned char* data, Py_ssize_t at, Py_ssize_t end, bint old) except -1
