# The tools that build a release.
channels: [conda-forge]
dependencies:
  - rust=1.95.0
  - rust-src=1.95.0
  - rattler-build=0.61.4
  - python=3.12
  - pip
  - uv
  - pip:
      - cargo-zigbuild==0.24.1
      - ziglang==0.15.2
      - wheel==0.48.0
