cimport cython

from walbeam.protocol.buffer cimport Buffer, read_u32, read_u64

cdef int _IDLE, _ORDINARY, _SINGLE, _SEGMENT
cdef Py_ssize_t _HEADER, _BEGIN_SIZE, _COMMIT_SIZE
cdef unsigned char _COPY_DATA, _LOG_DATA, _BEGIN, _COMMIT, _INSERT, _UPDATE, _DELETE, _SAVEPOINT


cdef class Scanner:
    cdef public Buffer payload, subxids
    cdef public set admitted, repeated
    cdef public dict unwanted
    cdef public int state
    cdef public bint dropping, has_skipped, inserts_only
    cdef public unsigned int xid, subxid
    cdef public unsigned long long finish_lsn, halt_lsn, skip_lsn, commit_lsn, end_lsn
    cdef public long long commit_time
    cdef public Py_ssize_t size_limit, block_limit, boundary, transactions, shared_lsns
    cdef unsigned long long row_lsn

    @cython.locals(
        data=cython.p_const_uchar, size=Py_ssize_t, body=Py_ssize_t, fields=Py_ssize_t, following=Py_ssize_t,
        kind=cython.uchar, relid=cython.uint, known_relid=cython.longlong, wanted=cython.bint,
        lsn=cython.ulonglong, payload=Buffer,
    )
    cpdef Py_ssize_t scan(self, bytearray wire, Py_ssize_t at, Py_ssize_t end) except -1
    cpdef bint is_unwanted(self, unsigned int relid) except -1
    cpdef int enter(self, unsigned int subxid) except -1
    cpdef int clear(self) except -1
    cpdef int keep(self, bytes frames) except -1
    cpdef int add(self, bytes message) except -1
    cdef int frame(self, unsigned char kind, const unsigned char* data, Py_ssize_t start, Py_ssize_t end) except -1
