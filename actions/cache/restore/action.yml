name: Restore from a repro server
description: Restores paths from the server that REPRO_REMOTE names.
inputs:
  path:
    description: Files, folders or patterns, one on each line. One that starts with ! excludes.
    required: true
  key:
    description: The name of the entry.
    required: true
  restore-keys:
    description: Starts of keys, one on each line, to try in order when `key` has no entry.
  fail-on-cache-miss:
    description: Fail the step when nothing is found.
    default: "false"
  lookup-only:
    description: Only find out whether there is an entry.
    default: "false"
  enableCrossOsArchive:
    description: Has no effect, since only Linux runners are served.
    default: "false"
outputs:
  cache-hit:
    description: "`true` for the exact key, `false` for another entry, and empty for a miss."
  cache-primary-key:
    description: The input `key`.
  cache-matched-key:
    description: The key of the entry that was found.
runs:
  using: node24
  main: ../main.mjs
