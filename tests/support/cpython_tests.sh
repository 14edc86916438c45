#!/bin/bash
# Runs CPython's own tests from tests.tar, in a step after `setup-python`.
set -eu
library=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
rm -rf "$library/test"
tar xf tests.tar -C "$library"

# These fail with conda-forge's packages wherever they are installed.
known=(
    # conda-forge patches how Python reads the registry of Windows.
    test_registry_win32
)
cd /tmp
python -m test -j0 -W --timeout 600 "${known[@]/#/--ignore=}"
