name: Set up repro
description: Installs a pinned repro on a Linux runner, and puts it on the PATH.
inputs:
  url:
    description: Where the program is. It is the file itself, not an archive.
    required: true
  sha256:
    description: Its SHA-256. Any other file is refused.
    required: true
outputs:
  path:
    description: The installed program.
    value: ${{ steps.install.outputs.path }}
runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/install.sh"
      env:
        REPRO_SETUP_URL: ${{ inputs.url }}
        REPRO_SETUP_SHA256: ${{ inputs.sha256 }}
