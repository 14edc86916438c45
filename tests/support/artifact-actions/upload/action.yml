name: Stands in for actions/upload-artifact
description: Uploads a folder or a file with the real client.
inputs:
  name: {description: The artifact, default: artifact}
  path: {description: One folder or file, required: true}
  retention-days: {description: How long it is kept}
  compression-level: {description: Of the archive, default: "6"}
  include-hidden-files: {description: Whether names may start with a dot, default: "false"}
  overwrite: {description: Has no effect since no job runs twice, default: "false"}
runs: {using: node20, main: main.mjs}
