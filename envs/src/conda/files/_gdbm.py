"""What `dbm.gnu` stands on. conda-forge builds Python without it, so this calls the system's libgdbm."""

import ctypes
import os
import sys
from ctypes import c_char_p, c_int, c_void_p
from typing import Any, List, Optional, Tuple, Type, TypeVar, Union

__all__ = ["error", "open", "open_flags"]

open_flags = "rwcnfsu"

_MODES = {"r": 0, "w": 1, "c": 2, "n": 3}
_OPTIONS = {"f": 0x10, "s": 0x20, "u": 0x40}
if sys.version_info >= (3, 15):
    open_flags += "m"
    _OPTIONS["m"] = 0x80
_REPLACE = 1
_ITEM_NOT_FOUND = 15

_Key = Union[str, bytes]
_Path = Union[str, bytes, "os.PathLike[str]"]
_Self = TypeVar("_Self", bound="_Database")


class error(OSError):
    pass


class _Datum(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("size", c_int)]


def _load(name: str, prefix: str, **signatures: Tuple[Any, ...]) -> ctypes.PyDLL:
    """The library, with each function under its name without the prefix."""
    try:
        # PyDLL keeps the GIL, which is all that guards a database against other threads.
        library = ctypes.PyDLL(name, use_errno=True)
    except OSError as cause:
        raise ImportError(str(cause)) from None
    for short_name, (result, *arguments) in signatures.items():
        function = library[prefix + short_name]
        function.restype = result
        function.argtypes = arguments
        setattr(library, short_name, function)
    return library


_library = _load(
    "libgdbm.so.6",
    "gdbm_",
    open=(c_void_p, c_char_p, c_int, c_int, c_int, c_void_p),
    close=(c_int, c_void_p),
    fetch=(_Datum, c_void_p, _Datum),
    store=(c_int, c_void_p, _Datum, _Datum, c_int),
    delete=(c_int, c_void_p, _Datum),
    firstkey=(_Datum, c_void_p),
    nextkey=(_Datum, c_void_p, _Datum),
    reorganize=(c_int, c_void_p),
    sync=(c_int, c_void_p),
    errno_location=(ctypes.POINTER(c_int),),
    strerror=(c_char_p, c_int),
)
_free = _library["free"]
_free.argtypes = [c_void_p]
_GDBM_VERSION = tuple((c_int * 3).in_dll(_library, "gdbm_version_number"))


def _datum(value: _Key) -> _Datum:
    if isinstance(value, str):
        value = value.encode()
    elif not isinstance(value, bytes):
        raise TypeError("keys and values must be bytes or str, not " + type(value).__name__)
    datum = _Datum(ctypes.cast(c_char_p(value), c_void_p).value, len(value))
    datum.owner = value
    return datum


def _bytes(datum: _Datum) -> Optional[bytes]:
    return None if datum.data is None else ctypes.string_at(datum.data, datum.size)


def _take(datum: _Datum) -> Optional[bytes]:
    """The content of a datum that libgdbm allocated for the caller."""
    content = _bytes(datum)
    _free(datum.data)
    return content


def _failure() -> error:
    return error(os.fsdecode(_library.strerror(_library.errno_location()[0])))


class _Database:
    """What the two kinds of database share."""

    __slots__ = ("_opened",)
    __iter__ = None
    _library: ctypes.PyDLL
    _opened: Optional[int]

    @staticmethod
    def _content(datum: _Datum) -> Optional[bytes]:
        raise NotImplementedError

    def _closed(self) -> OSError:
        raise NotImplementedError

    def __setitem__(self, key: _Key, value: _Key) -> None:
        raise NotImplementedError

    def __delitem__(self, key: _Key) -> None:
        raise NotImplementedError

    def keys(self) -> List[bytes]:
        raise NotImplementedError

    def __new__(cls: Type[_Self], *arguments: object, **named: object) -> _Self:
        raise TypeError("cannot create '%s.%s' instances" % (cls.__module__, cls.__name__))

    @classmethod
    def _of(cls: Type[_Self], handle: int) -> _Self:
        database = object.__new__(cls)
        database._opened = handle
        return database

    @property
    def _handle(self) -> int:
        if self._opened is None:
            raise self._closed()
        return self._opened

    def close(self) -> None:
        if self._opened is not None:
            self._library.close(self._opened)
            self._opened = None

    __del__ = close

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self.keys())

    def __contains__(self, key: _Key) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: _Key) -> bytes:
        value: Optional[bytes] = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def get(self, key: _Key, default: Any = None) -> Any:
        value = self._content(self._library.fetch(self._handle, _datum(key)))
        return default if value is None else value

    def setdefault(self, key: _Key, default: _Key = b"") -> _Key:
        if key in self:
            return self[key]
        self[key] = default
        return default

    if sys.version_info >= (3, 13):

        def clear(self) -> None:
            for key in self.keys():
                del self[key]


class gdbm(_Database):
    __slots__ = ()
    _library = _library
    _content = staticmethod(_take)

    def _closed(self) -> error:
        return error("GDBM object has already been closed")

    def __setitem__(self, key: _Key, value: _Key) -> None:
        if _library.store(self._handle, _datum(key), _datum(value), _REPLACE) < 0:
            raise _failure()

    def __delitem__(self, key: _Key) -> None:
        if _library.delete(self._handle, _datum(key)) < 0:
            raise KeyError(key) if _library.errno_location()[0] == _ITEM_NOT_FOUND else _failure()

    def firstkey(self) -> Optional[bytes]:
        return _take(_library.firstkey(self._handle))

    def nextkey(self, key: _Key) -> Optional[bytes]:
        return _take(_library.nextkey(self._handle, _datum(key)))

    def keys(self) -> List[bytes]:
        keys = []
        key = self.firstkey()
        while key is not None:
            keys.append(key)
            key = self.nextkey(key)
        return keys

    def reorganize(self) -> None:
        if _library.reorganize(self._handle) < 0:
            raise _failure()

    def sync(self) -> None:
        _library.sync(self._handle)


def _path(filename: _Path) -> bytes:
    path = os.fsencode(filename)
    if b"\0" in path:
        raise ValueError("embedded null byte")
    return path


def open(filename: _Path, flags: str = "r", mode: int = 0o666) -> gdbm:
    if flags[:1] not in _MODES:
        raise error("First flag must be one of 'r', 'w', 'c' or 'n'")
    bits = _MODES[flags[0]]
    for flag in flags[1:]:
        if flag not in _OPTIONS:
            raise error("Flag '%s' is not supported." % flag)
        bits |= _OPTIONS[flag]
    ctypes.set_errno(0)
    handle = _library.open(_path(filename), 0, bits, mode, None)
    if handle is None:
        number = ctypes.get_errno()
        raise error(number, os.strerror(number), os.fsdecode(filename)) if number else _failure()
    return gdbm._of(handle)
