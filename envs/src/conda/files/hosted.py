"""Turns conda-forge's Python into what actions/python-versions installs.

The Python that is changed runs this, so it must work from 3.6 on. The arguments are the folder of the
libraries that this Python needs, and the names of the packages that are Python itself.
"""

import glob
import json
import os
import pprint
import re
import subprocess
import sys
import sysconfig
from typing import Any, Callable, Dict, Match

Variables = Dict[str, Any]

PREFIX = sys.prefix
LIBRARIES = sys.argv[1]
OWN_PACKAGES = sys.argv[2:]
STDLIB = sysconfig.get_path("stdlib")
SITE = sysconfig.get_path("purelib")
VERSION = "%d.%d" % sys.version_info[:2]


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes, mode: int = 0o644) -> None:
    # A running program cannot be written to, but it can be replaced.
    with open(path + ".new", "wb") as file:
        file.write(content)
    os.chmod(path + ".new", mode)
    os.replace(path + ".new", path)


def edit(pattern: str, change: Callable[[bytes], bytes]) -> None:
    for path in glob.glob(pattern):
        if not os.path.islink(path):
            write(path, change(read(path)), os.stat(path).st_mode & 0o777)


def remove(*patterns: str) -> None:
    subprocess.check_call(["rm", "-rf"] + [path for pattern in patterns for path in glob.glob(pattern)])


def link(target: str, path: str) -> None:
    remove(path)
    os.symlink(target, path)


def find_libraries_in_their_folder() -> None:
    """Points the extension modules away from `lib`, which steps have on LD_LIBRARY_PATH."""
    modules = STDLIB + "/lib-dynload"
    os.symlink(os.path.relpath(LIBRARIES + "/lib", modules), modules + "/.libs")
    # Both search paths have the same length, so nothing in the file moves.
    edit(modules + "/*.so", lambda elf: re.sub(rb"\$ORIGIN/\.\./\.\.(?=/?[:\0])", b"$ORIGIN/.libs", elf))


def hide_other_packages() -> None:
    """Keeps the programs and headers of Python's libraries from standing in for the system's."""
    for path in glob.glob(PREFIX + "/conda-meta/*.json"):
        record = json.loads(read(path).decode())
        if record["name"] not in OWN_PACKAGES:
            for name in record["files"]:
                if name.startswith(("bin/", "include/", "lib/pkgconfig/")) and os.path.lexists(name):
                    os.remove(name)


def trust_the_system() -> None:
    if os.path.isdir(LIBRARIES + "/ssl"):
        link("/etc/ssl/certs", LIBRARIES + "/ssl/certs")
        link("/etc/ssl/certs/ca-certificates.crt", LIBRARIES + "/ssl/cert.pem")


def remove_what_conda_adds() -> None:
    remove("bin/python3.1", "lib/python3.1", "bin/pydoc", "CACHEDIR.TAG")
    remove("compiler_compat", "share/python_compiler_compat")
    remove(SITE + "/pip-*.dist-info/direct_url.json")
    # In early free-threaded builds, only this file leads to pip.
    if os.path.isdir(SITE + "/pip"):
        remove(SITE + "/conda-site.pth")
    # Tools take a prefix with `conda-meta`, or a `sys.version` that names conda, for a conda environment.
    os.rename("conda-meta", ".conda-meta")
    branded = b" | packaged by conda-forge | (%.80s) %.80s"
    plain = b" (%.80s) %.80s\0"
    for pattern in ("bin/python3.*[0-9mt]", "lib/libpython3*.so*"):
        # The end stays, since the linker may have shared it with another string.
        edit(pattern, lambda elf: elf.replace(branded, plain + branded[len(plain):]))


def plain_build_variables(conda: Variables) -> Variables:
    """What `./configure --enable-shared --enable-optimizations` gives with the system's gcc."""
    _, release = str(os.confstr("CS_GNU_LIBC_VERSION")).split()
    glibc = tuple(int(number) for number in release.split(".")[:2])
    threads = " -pthread" if glibc < (2, 34) else ""
    cc = "gcc" + threads
    cxx = "g++" + threads
    optimisation = "-DNDEBUG -g -fwrapv -O3 -Wall" if sys.version_info < (3, 12) else "-DNDEBUG -g -O3 -Wall"
    cflags = " ".join(conda["BASECFLAGS"].split() + [optimisation])
    rpath = "-Wl,--rpath=%s/lib" % PREFIX
    system = conda["HOST_GNU_TYPE"].split("-")[0]
    system += "-pc-linux-gnu" if system == "x86_64" else "-unknown-linux-gnu"
    variables: Variables = {
        "AR": "ar",
        "RANLIB": "ranlib",
        "READELF": "readelf",
        "CC": cc,
        "LINKCC": cc,
        "MAINCC": cc,
        "CXX": cxx,
        "GNULD": "yes",
        "OPT": optimisation,
        "CFLAGS": cflags,
        "PY_CFLAGS": cflags,
        "CONFIGURE_CFLAGS": "",
        "CPPFLAGS": "-I. -I./Include",
        "PY_CPPFLAGS": "-I. -I./Include",
        "CONFIGURE_CPPFLAGS": "",
        "LDFLAGS": rpath,
        "PY_LDFLAGS": rpath,
        "CONFIGURE_LDFLAGS": rpath,
        "LDSHARED": "%s -shared %s" % (cc, rpath),
        "BLDSHARED": "%s -shared %s" % (cc, rpath),
        "LDCXXSHARED": "%s -shared %s" % (cxx, rpath),
        "BUILD_GNU_TYPE": system,
        "HOST_GNU_TYPE": system,
        "TZPATH": "/usr/share/zoneinfo:/usr/lib/zoneinfo:/usr/share/lib/zoneinfo:/etc/zoneinfo",
    }
    library = "python" + conda["LDVERSION"]
    if os.path.exists("lib/lib%s.so" % library):
        variables.update(
            Py_ENABLE_SHARED=1,
            PY_ENABLE_SHARED=1,
            LDLIBRARY="lib%s.so" % library,
            INSTSONAME="lib%s.so.1.0" % library,
            BLDLIBRARY="-L. -l" + library,
            PY3LIBRARY="libpython3.so" if os.path.exists("lib/libpython3.so") else "",
        )
    return variables


def assign(text: bytes, variables: Variables, form: str) -> bytes:
    """Replaces the one-line assignments to these variables in a Makefile or a shell script."""

    def replace(found: Match[str]) -> str:
        name = found.group(1)
        return form % (name, variables[name]) if name in variables else found.group(0)

    return re.sub(r"(?m)^(\w+)=.*(?<!\\)$", replace, text.decode()).encode()


def describe_a_plain_build() -> None:
    """Changes the compilers and flags in each file that build tools read them from."""
    name = "_sysconfigdata_%s_%s_%s" % (sys.abiflags, sys.platform, sys.implementation._multiarch)
    conda = __import__(name).build_time_vars
    plain = plain_build_variables(conda)

    def changed(variables: Variables) -> Variables:
        return {name: plain.get(name, value) for name, value in variables.items()}

    remove(STDLIB + "/_sysconfigdata*")
    write("%s/%s.py" % (STDLIB, name), ("build_time_vars = %s\n" % pprint.pformat(changed(conda))).encode())
    edit(
        STDLIB + "/_sysconfig_vars_*.json",
        lambda text: json.dumps(changed(json.loads(text.decode())), indent=2).encode(),
    )
    # In these two, CFLAGS and its kin hold only what was given to `configure`.
    given = dict(plain, CFLAGS="", LDFLAGS=plain["CONFIGURE_LDFLAGS"])
    edit("bin/python3*-config", lambda text: assign(text, given, '%s="%s"'))
    edit(STDLIB + "/config-*/Makefile", lambda text: assign(text, plain, "%s=\t\t%s"))


def add_dbm(inputs: str) -> None:
    for name in ("_gdbm", "_dbm"):
        if not glob.glob("%s/lib-dynload/%s.*" % (STDLIB, name)):
            write("%s/%s.py" % (STDLIB, name), read("%s/%s.py" % (inputs, name)))


def add_setuptools() -> None:
    """Up to 3.11 ensurepip installs setuptools too. GitHub then upgrades only pip."""
    bundled = STDLIB + "/ensurepip/_bundled"
    if glob.glob(bundled + "/setuptools-*.whl"):
        # The installed pip may be any version that the workflow asked for.
        variables = dict(os.environ, PYTHONPATH=glob.glob(bundled + "/pip-*.whl")[0])
        options = ["--no-index", "--no-cache-dir", "--no-compile", "--find-links", bundled]
        subprocess.check_call([sys.executable, "-m", "pip", "install", "setuptools"] + options, env=variables)


def add_commands() -> None:
    link("./bin/python" + VERSION, "python")
    link("python" + VERSION, "bin/python" + VERSION.replace(".", ""))
    if not os.path.exists("bin/pip" + VERSION):
        write("bin/pip" + VERSION, read("bin/pip"), 0o755)
    # The toolkit's `find` sees only the tools that have this mark.
    write(PREFIX + ".complete", b"")


def main() -> None:
    inputs = os.getcwd()
    os.chdir(PREFIX)
    if LIBRARIES == PREFIX:
        hide_other_packages()
    else:
        find_libraries_in_their_folder()
        describe_a_plain_build()
        add_dbm(inputs)
    trust_the_system()
    remove_what_conda_adds()
    add_setuptools()
    add_commands()


main()
