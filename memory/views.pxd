cpdef plain_key(key)
cdef _plain_item(item)
