#!/usr/bin/env bash
# Writes the bundle of a run that passes only by the rules of format 1, with the program that had those rules.
# Usage: make-replay.sh PROGRAM BUNDLE. It needs gcc, on x86-64.
set -euo pipefail
repro=$(realpath "$1")
bundle=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export REPRO_HOME=$work/store REPRO_NO_BACKGROUND=1

# The image's only program stands for a shell. Whatever its script says, it prints its variables.
mkdir -p root app/.github/workflows app/inner
gcc -x c -Os -fno-builtin -nostdlib -static -s -o root/tool - <<'END'
__asm__(".globl _start; _start: mov %rsp, %rdi; call print; mov $60, %eax; xor %edi, %edi; syscall");
void print(long *stack) {
    for (char **each = (char **)stack + stack[0] + 2; *each; each++) {
        long size = 0, call = 1;
        while ((*each)[size]) size++;
        (*each)[size] = '\n';
        __asm__ volatile("syscall" : "+a"(call) : "D"(1), "S"(*each), "d"(size + 1) : "rcx", "r11", "memory");
    }
}
END
tar -C root -cf layer.tar tool
cat >config.json <<END
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -c-64)"]}}
END
echo '[{"Config": "config.json", "RepoTags": ["box:latest"], "Layers": ["layer.tar"]}]' >manifest.json
tar -cf image.tar manifest.json config.json layer.tar

cd app
printf '[images]\nbox = "docker-archive:../image.tar"\n' >repro.toml
cat >inner/action.yml <<'END'
runs:
  using: composite
  steps:
    - {uses: dorny/test-reporter@v2, with: {name: n, reporter: java-junit, path: none.xml}}
    - {uses: github/codeql-action/autobuild@v3}
END
cat >.github/workflows/ci.yml <<'END'
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    container: {image: box, options: -e FROM_OPTION=1 --read-only}
    env: {UPPER: set}
    steps:
      - uses: actions/checkout@v4
      - {id: bench, uses: CodSpeedHQ/action@v4, with: {run: exit 1}}
      - uses: ./inner
      - shell: /tool {0}
        run: anything
        continue-on-eror: true
        env:
          SEEN: "[${{ runner.workspace }}] [${{ job.workflow_ref }}] ${{ env.upper }} ${{ steps.bench.outcome }}"
END
git init -q -b main
git remote add origin https://git.test/team/app
git add -A
GIT_COMMITTER_DATE='@1700000000 +0000' git -c user.name=Test -c user.email=test@localhost commit -qm first
"$repro" build --cell test
"$repro" bundle last -o "$bundle"
