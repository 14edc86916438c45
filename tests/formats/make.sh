#!/usr/bin/env bash
# Writes a fixture with a store, a lock, a bundle and a server's storage, as the given program stores them.
# Usage: make.sh PROGRAM ARCHIVE. It needs gcc and umoci, on x86-64.
set -euo pipefail
repro=$(realpath "$1")
archive=$(realpath "$2")
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
cd "$work"
export REPRO_HOME=$work/store REPRO_NO_BACKGROUND=1

# The image's only program stands for a shell. Whatever its script says, it makes the folder /made.
mkdir -p root app/.github/workflows app/files
gcc -x assembler -nostdlib -static -s -o root/tool - <<'END'
.globl _start
_start: mov $83, %eax; lea name(%rip), %rdi; mov $0755, %esi; syscall
        mov $60, %eax; xor %edi, %edi; syscall
name:   .asciz "/made"
END
umoci init --layout app/image
umoci new --image app/image:latest
umoci insert --rootless --no-history --image app/image:latest root /

cd app
echo content >files/one
ln -s one files/link
cat >repro.toml <<'END'
[images]
box = "oci:./image:latest"

[[step]]
name = "stored"
inputs = ["files/**"]
END
cat >.github/workflows/ci.yml <<'END'
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    container: box
    steps:
      - uses: actions/checkout@v4
      - {id: stored, shell: "/tool {0}", run: anything}
      - {uses: actions/cache@v4, with: {key: files, path: files}}
      - {uses: actions/upload-artifact@v4, with: {name: kept, path: files}}
END
git init -q -b main
git remote add origin https://git.test/team/app
git add -A
git -c user.name=Test -c user.email=test@localhost commit -qm first

"$repro" token create --storage ../storage --scope admin --refs '**' >../token
"$repro" serve --storage ../storage --listen 127.0.0.1:0 2>../log &
until grep -q address ../log; do sleep 0.1; done
REPRO_REMOTE=$(grep -o 'http://[0-9.:]*' ../log) REPRO_TOKEN=$(cat ../token) "$repro" build --cell test --push
"$repro" bundle last -o ../run.bundle

cd ..
rm -r store/cache/* store/layers/* store/reserve app/.git/hooks
tar --sort=name --owner=0 --group=0 --numeric-owner -czf "$archive" app run.bundle storage store token
