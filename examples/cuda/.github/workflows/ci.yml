name: CUDA

on: push

jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        cuda: ["11.2", "11.8", "12.4", "12.6", "13"]
    steps:
      - uses: actions/checkout@v4

      - name: Install CUDA
        uses: Jimver/cuda-toolkit@v0.2.23
        with:
          cuda: ${{ matrix.cuda }}
          method: network
          sub-packages: '["nvcc", "cudart-dev"]'
          non-cuda-sub-packages: '["libcublas-dev", "libcurand-dev", "libcusparse-dev"]'

      - name: Build with CUDA as a language
        run: cmake -S modern -B build/modern && cmake --build build/modern

      - name: Build with the older FindCUDA module
        run: cmake -S legacy -B build/legacy -Wno-dev -DCUDA_TOOLKIT_ROOT_DIR=$CUDA_PATH && cmake --build build/legacy

      - name: Run
        run: build/modern/scale && build/legacy/scale
