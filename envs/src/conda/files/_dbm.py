"""What `dbm.ndbm` stands on. conda-forge builds Python without it, so this calls the system's libgdbm."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_void_p
from typing import List

from _gdbm import _REPLACE, _bytes, _Database, _Datum, _datum, _Key, _load, _Path, _path

__all__ = ["error", "library", "open"]

library = "GNU gdbm"

_MODES = {
    "r": os.O_RDONLY,
    "w": os.O_RDWR,
    "rw": os.O_RDWR | os.O_CREAT,
    "c": os.O_RDWR | os.O_CREAT,
    "n": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
}

_library = _load(
    "libgdbm_compat.so.4",
    "dbm_",
    open=(c_void_p, c_char_p, c_int, c_int),
    close=(None, c_void_p),
    fetch=(_Datum, c_void_p, _Datum),
    store=(c_int, c_void_p, _Datum, _Datum, c_int),
    delete=(c_int, c_void_p, _Datum),
    firstkey=(_Datum, c_void_p),
    nextkey=(_Datum, c_void_p),
    clearerr=(None, c_void_p),
)


class error(OSError):
    pass


class dbm(_Database):
    __slots__ = ("_is_writable",)
    _is_writable: bool
    _library = _library
    _content = staticmethod(_bytes)

    def _closed(self) -> error:
        return error("DBM object has already been closed")

    def __setitem__(self, key: _Key, value: _Key) -> None:
        if _library.store(self._handle, _datum(key), _datum(value), _REPLACE) < 0:
            _library.clearerr(self._handle)
            raise error("cannot add item to database")

    def __delitem__(self, key: _Key) -> None:
        if _library.delete(self._handle, _datum(key)) < 0:
            _library.clearerr(self._handle)
            raise KeyError(key) if self._is_writable else error("cannot delete item from database")

    def keys(self) -> List[bytes]:
        keys = []
        key = _bytes(_library.firstkey(self._handle))
        while key is not None:
            keys.append(key)
            key = _bytes(_library.nextkey(self._handle))
        return keys


def open(filename: _Path, flags: str = "r", mode: int = 0o666) -> dbm:
    if flags not in _MODES:
        raise error("arg 2 to open should be 'r', 'w', 'c', or 'n'")
    handle = _library.open(_path(filename), _MODES[flags], mode)
    if handle is None:
        number = ctypes.get_errno()
        raise error(number, os.strerror(number), os.fsdecode(filename))
    database = dbm._of(handle)
    database._is_writable = flags != "r"
    return database
