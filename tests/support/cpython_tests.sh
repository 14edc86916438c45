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
# These give a file or a process to another user. They expect EPERM, and a sandbox with one id answers EINVAL.
[ "$(stat -c %u /etc)" = 0 ] ||
    known+=(test_chown_without_permission '*.POSIXProcessTestCase.test_user' '*.POSIXProcessTestCase.test_group')
# A plain build fails these too on a kernel without UDP-Lite.
python -c 'from socket import *; socket(AF_INET, SOCK_DGRAM, IPPROTO_UDPLITE)' 2> /dev/null || known+=('*UDPLITE*')
cd /tmp
python -m test -j0 -W --timeout 600 "${known[@]/#/--ignore=}"
