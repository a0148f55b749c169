cimport cython

from walbeam.protocol.buffer cimport Buffer, read_u32
from walbeam.protocol.tuples cimport ChangeParser, skip_cell
from walbeam.transforms.encode cimport ArrayWriter, CopyWriter, likely_size
from walbeam.transforms.keys cimport KeyIndex, numbers

cdef unsigned char _INSERT, _UPDATE, _DELETE, _TRUNCATE, _SAVEPOINT, _UNCHANGED
cdef long long _NONE, _UNKNOWN
cdef Py_ssize_t _MIN_CHANGES, _MIN_COPY_ROWS
cdef bytes _FLAGS


@cython.final
cdef class _Shape:
    cdef object table
    cdef unsigned int relid
    cdef Py_ssize_t width, key_width, first_history, last_history
    cdef long long[::1] key, old_cells, new_cells
    cdef ChangeParser parser
    cdef bint unique, inserts_only, in_order, listed, moved, frees
    cdef list vacated


@cython.locals(data=cython.p_const_uchar, rows=Py_ssize_t, inserts=Py_ssize_t, at=Py_ssize_t)
cdef tuple _count_rows(bytes payload)


@cython.final
cdef class Folder:
    cdef bytes payload
    cdef const unsigned char* data
    cdef dict tables, shapes
    cdef list touched, operations
    cdef KeyIndex keys
    cdef long long[::1] holder, origin, latest, next_history, duplicate, frame_at, row_at, earlier
    cdef bytearray assumed_free
    cdef Py_ssize_t histories, versions, unflushed_start, unflushed_changes
    cdef bint keyed, irregular
    cdef public Py_ssize_t changes
    cdef public bint unfolded
    cdef public set freeing_tables

    @cython.locals(
        data=cython.p_const_uchar, at=Py_ssize_t, following=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t,
        kind=cython.uchar, relid=cython.uint, shape=_Shape,
    )
    cpdef list fold(self, bint keep_savepoints)
    cdef _Shape shape_of(self, unsigned int relid)
    @cython.locals(data=cython.p_const_uchar, has_old=cython.bint, new_at=Py_ssize_t, key=Py_ssize_t,
                   history=Py_ssize_t, new_key=Py_ssize_t, column=Py_ssize_t)
    cdef int take(self, _Shape shape, unsigned char kind, Py_ssize_t at, Py_ssize_t end) except -1
    @cython.locals(data=cython.p_const_uchar, store=Buffer, place=Py_ssize_t, column=Py_ssize_t, cell=Py_ssize_t)
    cdef Py_ssize_t key_of(self, _Shape shape, bint new, bint has_old) except -1
    @cython.locals(history=Py_ssize_t)
    cdef Py_ssize_t start_history(self, _Shape shape, Py_ssize_t origin) except -1
    @cython.locals(history=Py_ssize_t)
    cdef Py_ssize_t leave(self, _Shape shape, Py_ssize_t key) except -1
    cdef int arrive(self, _Shape shape, Py_ssize_t key, Py_ssize_t history) except -1
    cdef int add_version(self, Py_ssize_t history, Py_ssize_t frame_at, Py_ssize_t row_at) except -1
    @cython.locals(shape=_Shape)
    cdef int flush(self, Py_ssize_t end) except -1
    cdef int go_in_order(self, Py_ssize_t start, Py_ssize_t end) except -1
    @cython.locals(history=Py_ssize_t, key=Py_ssize_t, deleted=list, updated=list, inserted=list, probed=list,
                   survives=cython.bint)
    cdef list net_effect(self, _Shape shape)
    @cython.locals(out=Buffer, row=Py_ssize_t, history=Py_ssize_t, version=Py_ssize_t)
    cdef bytes sources(self, list histories)
    @cython.locals(data=cython.p_const_uchar, version=Py_ssize_t, column=Py_ssize_t, at=Py_ssize_t,
                   missing=Py_ssize_t, newest=cython.bint)
    cdef int gather(self, _Shape shape, Py_ssize_t history) except -1
    @cython.locals(arrays=ArrayWriter, data=cython.p_uchar, key=Py_ssize_t, at=Py_ssize_t, place=Py_ssize_t)
    cdef list key_arrays(self, _Shape shape, list keys)
    @cython.locals(arrays=ArrayWriter, flags=ArrayWriter, history=Py_ssize_t, column=Py_ssize_t, cell=Py_ssize_t,
                   place=Py_ssize_t, rows=Py_ssize_t, kept="long long[::1]", columns=list, partial=list)
    cdef object update(self, _Shape shape, list histories)
    @cython.locals(arrays=ArrayWriter, writer=CopyWriter, history=Py_ssize_t, column=Py_ssize_t)
    cdef object insert(self, _Shape shape, list histories)
