cimport cython

@cython.locals(first=cython.uint)
cdef unsigned int read_u32(const unsigned char* data, Py_ssize_t at) noexcept
@cython.locals(high=cython.ulonglong)
cdef unsigned long long read_u64(const unsigned char* data, Py_ssize_t at) noexcept


@cython.final
cdef class Buffer:
    cdef bytearray store
    cdef unsigned char* data
    cdef Py_ssize_t capacity
    cdef public Py_ssize_t size

    cdef int grow(self, Py_ssize_t needed) except -1
    cdef int put_byte(self, unsigned char value) except -1
    @cython.locals(data=cython.p_uchar, at=Py_ssize_t)
    cdef int put_u32(self, unsigned int value) except -1
    @cython.locals(data=cython.p_uchar, at=Py_ssize_t, offset=Py_ssize_t)
    cdef int put(self, const unsigned char* source, Py_ssize_t start, Py_ssize_t length) except -1
    cpdef bytes copy(self, Py_ssize_t start, Py_ssize_t end)
