name: Cache on a repro server
description: Restores paths from the server that REPRO_REMOTE names, and saves them when the job has succeeded.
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
  upload-chunk-size:
    description: Has no effect, since content decides where chunks end.
  enableCrossOsArchive:
    description: Has no effect, since only Linux runners are served.
    default: "false"
  save-always:
    description: Has no effect.
    default: "false"
    deprecationMessage: To save after a failure, use the `save` action with `if`.
outputs:
  cache-hit:
    description: "`true` for the exact key, `false` for another entry, and empty for a miss."
runs:
  using: node24
  main: main.mjs
  post: post.mjs
  post-if: success()
