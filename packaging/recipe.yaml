# Packs the files that pack.sh has laid out. Nothing is compiled here.
package:
  name: repro-cli
  version: ${{ env.get("REPRO_VERSION") }}
source:
  path: ${{ env.get("REPRO_FILES") }}
  use_gitignore: false
build:
  # It holds the platform, so that both architectures' packages can lie in one folder.
  string: ${{ target_platform | replace("-", "_") }}
  script: cp -a bin share "$PREFIX"
  dynamic_linking:
    binary_relocation: false
about:
  summary: Runs cells of GitHub Actions workflows in content-addressed sandboxes
