name: Save on a repro server
description: Saves paths on the server that REPRO_REMOTE names.
inputs:
  path:
    description: Files, folders or patterns, one on each line. One that starts with ! excludes.
    required: true
  key:
    description: The name of the entry.
    required: true
  upload-chunk-size:
    description: Has no effect, since content decides where chunks end.
  enableCrossOsArchive:
    description: Has no effect, since only Linux runners are served.
    default: "false"
runs:
  using: node24
  main: main.mjs
