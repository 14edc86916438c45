"""Shows the environment to a source package with no `pyproject.toml`, which uv would build in isolation."""

import os
import site
import sys

# A build starts in the package's folder. This tells the Pythons that it runs in other folders.
MARK = "REPRO_BUILDS_IN_ENVIRONMENT"


def show_environment() -> None:
    os.environ[MARK] = "1"
    # The environment's setuptools does the build, so the hook of uv's copy must go.
    hook = sys.modules.pop("_distutils_hack", None)
    if hook:
        hook.remove_shim()
    helpers = site.getsitepackages()[0]
    site.addsitedir(site.getsitepackages([sys.base_prefix])[0])
    sys.path.remove(helpers)
    sys.path.append(helpers)


is_legacy = os.path.exists("setup.py") and not os.path.exists("pyproject.toml")
if sys.prefix != sys.base_prefix and (is_legacy or MARK in os.environ):
    show_environment()
