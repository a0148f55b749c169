cimport cython

from walbeam.protocol.buffer cimport Buffer, read_u32

cdef unsigned char _COPY_DATA, _LOG_DATA, _SIGNATURE
cdef Py_ssize_t _COPY_HEADER, _ROW_HEADER
cdef bytes _NO_POSITIONS


@cython.locals(following=Py_ssize_t)
cdef Py_ssize_t _following(const unsigned char* data, Py_ssize_t at, Py_ssize_t end) except -1
@cython.locals(data=cython.p_const_uchar, end=Py_ssize_t, at=Py_ssize_t, following=Py_ssize_t, contents=Buffer)
cpdef bytes unwrap(bytearray wire)
@cython.locals(
    data=cython.p_const_uchar, zeros=cython.p_const_uchar, end=Py_ssize_t, at=Py_ssize_t, following=Py_ssize_t,
    start=Py_ssize_t, count=Py_ssize_t, out=Buffer,
)
cpdef Py_ssize_t as_log_data(bytearray rows, bytearray wire) except -1
