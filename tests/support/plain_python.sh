#!/bin/bash
# Checks, in a step after `setup-python`, what holds for the Python of a GitHub runner.
set -euxo pipefail
prefix=${pythonLocation:?}
version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
cd "$(mktemp -d)"

echo "> $version" "$(pip list --format=freeze | cut -d= -f1 | xargs)"
test -z "$(grep -rl placehold_placehold "$prefix")"
"pip$version" --version
"python${version/./}" --version
test -x "$prefix/python" -a -f "$prefix.complete" -a "$LD_LIBRARY_PATH" = "$prefix/lib"

# The system's programs, libraries and headers are the ones that a step finds.
test "$(command -v openssl bzip2 xz zstd tput | xargs dirname | uniq)" = /usr/bin
test "$(pkg-config --variable=prefix openssl)" = /usr
libraries=$(ldd /usr/bin/curl /bin/bash)
test "${libraries/"$prefix"/}" = "$libraries"
test ! -e "$prefix/include/openssl" -a ! -e "$prefix/conda-meta"

env -u SSL_CERT_FILE python - <<'PYTHON'
import curses, dbm, dbm.gnu, dbm.ndbm, lzma, os, readline, shelve, sqlite3, ssl, sys, sysconfig, tkinter

for name in ("LIBDIR", "INCLUDEPY", "BINDIR"):
    assert os.path.isdir(sysconfig.get_config_var(name)), name
for text in sysconfig.get_config_vars("CC", "CXX", "CFLAGS", "LDSHARED") + [sys.version]:
    assert "conda" not in text and "compiler_compat" not in text and "-isystem" not in text, text
assert tkinter.Tcl().eval("expr 6 * 7") == "42"
assert os.path.samefile(ssl.get_default_verify_paths().cafile, "/etc/ssl/certs/ca-certificates.crt")
with shelve.Shelf(dbm.gnu.open("gnu", "c")) as shelf:
    shelf["key"] = [42]
with shelve.open("gnu", "r") as shelf:
    assert dict(shelf) == {"key": [42]}
if sys.version_info >= (3, 9):
    import zoneinfo

    zoneinfo.ZoneInfo("Europe/Oslo")
PYTHON

cat >answer.c <<'C'
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer"};
PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&module); }
C
python -c 'import sysconfig; print("{LDSHARED} {CFLAGS} {CCSHARED} -I{INCLUDEPY} answer.c -o answer.so".format(**sysconfig.get_config_vars()))' | sh -e
python -c 'import answer'
readelf --sections answer.so | grep debug_info

# conda-forge has no libpython for 3.15.
if [ "$version" != 3.15 ]; then
    printf '#include <Python.h>\nint main() { Py_Initialize(); return PyRun_SimpleString("import ssl"); }\n' >embed.c
    options=(--cflags --ldflags)
    [ "${version#3.}" -lt 8 ] || options+=(--embed)
    read -ra flags <<<"$(python3-config "${options[@]}" | xargs)"
    gcc embed.c "${flags[@]}" -o embed
    ./embed
fi
