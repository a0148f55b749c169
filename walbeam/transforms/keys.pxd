cimport cython

from walbeam.protocol.buffer cimport Buffer

cdef unsigned long long _BITS, _PRIME, _BASIS


cpdef object numbers(Py_ssize_t count)


@cython.final
cdef class KeyIndex:
    cdef Buffer store
    cdef long long[::1] slots, starts
    cdef unsigned long long[::1] hashes
    cdef Py_ssize_t count, first, mask

    @cython.locals(
        data=cython.p_uchar, start=Py_ssize_t, length=Py_ssize_t, at=Py_ssize_t, slot=Py_ssize_t, key=Py_ssize_t,
        digest=cython.ulonglong,
    )
    cdef Py_ssize_t intern(self) except -1
    @cython.locals(data=cython.p_uchar, other=Py_ssize_t, offset=Py_ssize_t)
    cdef bint is_at(self, Py_ssize_t key, Py_ssize_t start, Py_ssize_t length) except -1
    cdef int forget(self) except -1
    cdef bytes all_hashes(self)
