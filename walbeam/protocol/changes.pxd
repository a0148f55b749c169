cimport cython

# Nothing here is a pointer, so every index is checked.
@cython.locals(start=Py_ssize_t, tag=int, value_tag=int, row=list)
cdef tuple _row(bytes payload, Py_ssize_t at, object table)
cdef object _change(bytes payload, Py_ssize_t at, Py_ssize_t end, dict tables)
cdef object _read_frame(bytes payload, dict tables, Py_ssize_t at, Py_ssize_t following)
