name: Stands in for actions/download-artifact
description: Downloads artifacts with the real client.
inputs:
  name: {description: One artifact that goes straight into the folder}
  pattern: {description: Artifacts that each get a folder if there are several}
  path: {description: The folder, default: .}
runs: {using: node20, main: main.mjs}
