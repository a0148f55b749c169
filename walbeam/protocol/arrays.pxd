cimport cython

from walbeam.protocol.buffer cimport Buffer, read_u32

cdef Py_ssize_t _HEADER_SIZE
cdef unsigned int _NULL_LENGTH


@cython.locals(out=Buffer)
cdef Buffer start_array(unsigned int element_type, Py_ssize_t length, Py_ssize_t capacity)
@cython.locals(out=Buffer, value=bytes)
cpdef bytes binary_array(unsigned int element_type, list values)
@cython.locals(data=cython.p_const_uchar, at=Py_ssize_t, length=cython.uint, values=list)
cpdef list elements(bytes array)
