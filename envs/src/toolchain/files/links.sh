#!/bin/sh
# Functions that put compilers and CUDA where workflows look for them. Calls are appended to this file,
# and stand-in.sh comes before it.
set -eu

multiarch=$MACHINE-linux-gnu

# wrapper NAME COMMAND...: writes /usr/bin/NAME, which runs the command with more arguments.
wrapper() {
    file=/usr/bin/$1
    shift
    printf '#!/bin/sh\nexec %s "$@"\n' "$*" >"$file"
    chmod 755 "$file"
}

# conda_gcc VERSION PREFIX system|sealed: with `system`, it uses the base's headers and libraries.
conda_gcc() {
    tools=$2/bin/$MACHINE-conda-linux-gnu
    flags=
    if [ "$3" = system ]; then
        flags="--sysroot=/ -B/usr/lib/$multiarch -idirafter /usr/include/$multiarch -L/usr/lib/$multiarch"
        # As an option, this would make even `gcc -v` try to link.
        mkdir -p /usr/lib/repro
        printf '*link:\n+ -rpath-link /usr/lib/%s\n\n' "$multiarch" >/usr/lib/repro/gcc.specs
        flags="$flags -specs=/usr/lib/repro/gcc.specs"
    fi
    stand_in "gcc-$1"
    stand_in "g++-$1"
    wrapper "gcc-$1" "$tools-gcc" "$flags"
    wrapper "g++-$1" "$tools-g++" "$flags"
    [ ! -e "$tools-gfortran" ] || wrapper "gfortran-$1" "$tools-gfortran" "$flags"
    for tool in cpp gcov gcc-ar gcc-nm gcc-ranlib; do
        wrapper "$tool-$1" "$tools-$tool"
    done
}

# conda_clang VERSION PREFIX GCC: it uses the base's C library, and the C++ library of that gcc.
conda_clang() {
    flags="--target=$multiarch --sysroot=/ --gcc-toolchain=/usr/lib/repro/gcc-$3"
    mkdir -p "/usr/lib/repro/gcc-$3/lib/gcc/$multiarch"
    ln -sfn "/usr/lib/gcc/$multiarch/$3" "/usr/lib/repro/gcc-$3/lib/gcc/$multiarch/$3"
    stand_in "clang-$1"
    wrapper "clang-$1" "$2/bin/clang-$1" "$flags"
    wrapper "clang++-$1" "$2/bin/clang-$1" --driver-mode=g++ "$flags"
    # The distribution's packages put OpenMP and libc++ in the same places.
    for library in libomp.so libc++.so libc++.so.1 libc++abi.so libc++abi.so.1; do
        [ ! -e "$2/lib/$library" ] || ln -sfn "$2/lib/$library" "/usr/lib/$multiarch/"
    done
    headers=$("$2/bin/clang-$1" -print-resource-dir)/include
    [ -e "$headers/omp.h" ] || [ ! -e "$2/include/omp.h" ] || ln -sf "$2/include/omp.h" "$headers/"
}

# unversioned gcc|clang VERSION
unversioned() {
    case $1 in
    gcc) names="gcc g++ cpp gcov gcc-ar gcc-nm gcc-ranlib" ;;
    clang) names="clang clang++" ;;
    esac
    for name in $names; do
        ln -sfn "$name-$2" "/usr/bin/$name"
    done
}

# as_cc gcc|clang
as_cc() {
    ln -sfn "$1" /usr/bin/cc
    ln -sfn "$(echo "$1" | sed 's/gcc/g/')++" /usr/bin/c++
}

prove() {
    "$1" -pthread proof.cpp -o /tmp/proof
    test "$(/tmp/proof)" = 42
}

# cuda_programs PREFIX: links NVIDIA's programs into $home. Those of their libraries, such as python3, stay off PATH.
cuda_programs() {
    for program in "$1"/bin/*; do
        if [ ! -e "$home/bin/${program##*/}" ] && grep -qsF "\"bin/${program##*/}" "$1"/conda-meta/cuda-*.json; then
            ln -s "$program" "$home/bin/"
        fi
    done
}

# cuda_borrowed PREFIX: adds the programs and NVTX's headers of another release, after conda_cuda.
cuda_borrowed() {
    cuda_programs "$1"
    for header in "$1"/targets/*/include/nvtx3 "$1"/targets/*/include/nvTools*; do
        [ ! -e "$header" ] || [ -e "$home/include/${header##*/}" ] || ln -s "$header" "$home/include/"
    done
}

# conda_cuda VERSION PREFIX
conda_cuda() {
    home=/usr/local/cuda-$1
    target=$2
    mkdir -p "$home/bin"
    for folder in "$2"/targets/*; do
        [ ! -d "$folder" ] || target=$folder
    done
    cuda_programs "$2"
    # nvcc finds its parts from the path that it is called by.
    rm "$home/bin/nvcc"
    wrapper "../local/cuda-$1/bin/nvcc" "$2/bin/nvcc"
    ln -s "$target/include" "$home/include"
    ln -s "$target/lib" "$home/lib64"
    ln -s "$2/nvvm" "$home/nvvm"
    [ "$target" = "$2" ] || ln -s "$2/targets" "$home/targets"
}

# debian_cuda VERSION: Debian spreads the toolkit over /usr. dpkg's lists tell which files are its.
debian_cuda() {
    home=/usr/local/cuda-$1
    mkdir -p "$home/bin" "$home/include" "$home/lib64" "$home/nvvm"
    # shellcheck disable=SC2016
    dpkg-query --show -f '${source:Package} ${binary:Package}\n' |
        awk '$1 ~ /^(nvidia-cuda-toolkit|cub|libthrust|libcudacxx)$/ { print $2 }' | xargs dpkg --listfiles |
        while read -r file; do
            case ${file%/*} in
            /usr/bin) ln -sfn "$file" "$home/bin/" ;;
            /usr/include) ln -sfn "$file" "$home/include/" ;;
            "/usr/lib/$multiarch") ln -sfn "$file" "$home/lib64/" ;;
            esac
        done
    ln -s /usr/lib/nvidia-cuda-toolkit/libdevice "$home/nvvm/libdevice"
}

# cuda_links HOME PATH...
cuda_links() {
    home=$1
    shift
    for path; do
        mkdir -p "${path%/*}/"
        [ "$path" = "$home" ] || ln -sfn "$home" "$path"
    done
    echo "$home/lib64" >/etc/ld.so.conf.d/cuda.conf
    ldconfig -X
}

prove_cuda() {
    /usr/local/cuda/bin/nvcc proof.cu -o /tmp/proof
}
