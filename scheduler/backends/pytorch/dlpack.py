"""Taking another library's array. PyTorch's own import trusts it, and aborts if it can't cope."""

import ctypes
from typing import Any

import torch

_IN_HOST_MEMORY = (1, 3, 11)  # DLPack's codes for the CPU, and for memory pinned by CUDA and ROCm.
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_accelerator(source: Any) -> tuple[torch.Tensor, bool]:
    """A tensor over its memory, and whether that may be written. Raises ValueError."""
    if source.__dlpack_device__()[0] in _IN_HOST_MEMORY:
        raise ValueError("it is in the host's memory")
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # It predates versions, and flags.
        capsule = source.__dlpack__()
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_address_in(capsule, name))
        described, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        described, writable = _Tensor.from_address(_address_in(capsule, name)), True
    if described.strides and any(step < 0 for step in described.strides[: described.ndim]):
        raise ValueError("PyTorch has no negative strides; wrap it first, and reverse the buffer")
    return torch.from_dlpack(source), writable
