#!/bin/sh
# The stages of making a layer of PyPI packages in $PREFIX, with $TOOL, which is uv or pip.
set -eu

export PATH="$PREFIX/bin:/opt/repro/uv/bin:$PATH" UV_PYTHON="$PREFIX/bin/python"
export UV_NO_CONFIG=1 UV_NO_PROGRESS=1 UV_PYTHON_DOWNLOADS=never UV_NO_INSTALLER_METADATA=1 UV_LINK_MODE=copy
# As pip does, take the best version of all indexes.
export UV_INDEX_STRATEGY=unsafe-best-match
export PIP_DISABLE_PIP_VERSION_CHECK=1 NO_COLOR=1
uv=/opt/repro/uv/bin/uv
touch requirements.txt
if [ -f sitecustomize.py ]; then
    mkdir -p /tmp/hook
    cp sitecustomize.py /tmp/hook
    export PYTHONPATH=/tmp/hook
fi
options() { grep '^-' requirements.txt || true; }
installed() { python -m pip list --format=freeze | sort; }

# Builds the source package $1 at a fixed path, from its pinned helpers.
build() {
    mkdir -p "/tmp/unpacked/$1" /tmp/build "helpers/$1"
    python -c 'import shutil, sys; shutil.unpack_archive(*sys.argv[1:])' "sources/$1"/* "/tmp/unpacked/$1"
    mv "/tmp/unpacked/$1"/* "/tmp/build/$1"
    if [ "$TOOL" = uv ]; then
        $uv build --wheel --no-index --find-links "helpers/$1" --out-dir wheels "/tmp/build/$1"
    else
        python -m pip wheel --no-deps --no-index --no-build-isolation --wheel-dir wheels "/tmp/build/$1"
    fi
}

case $1-$TOOL in
choose-uv)
    # uv would warn of an empty file.
    [ ! -s constraints.txt ] || export UV_CONSTRAINT=constraints.txt
    $uv pip install --dry-run -r requirements.txt
    ;;
choose-pip)
    [ -f before ] || installed >before
    python -m pip install --quiet -r requirements.txt -c constraints.txt
    installed | comm -13 before - | sed 's/^/ + /'
    ;;
try-uv)
    options >options.txt
    $uv pip install --verbose --no-cache --no-deps --target /tmp/tried -r options.txt "$2"
    ;;
locate-uv)
    options | cat - releases.txt | $uv pip compile --quiet --no-deps --format pylock.toml -o pylock.toml - >/dev/null
    ;;
locate-pip)
    options >options.txt
    python -m pip download --quiet --no-deps --dest found -r options.txt -r releases.txt
    ;;
install-*)
    mkdir -p wheels
    for source in sources/*; do
        [ ! -d "$source" ] || build "${source#sources/}"
    done
    if [ "$TOOL" = uv ]; then
        $uv pip install --no-index --no-deps --find-links wheels -r wanted.txt
    else
        python -m pip install --no-index --no-deps --no-compile --find-links wheels -r wanted.txt
    fi
    ;;
esac
