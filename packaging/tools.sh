# shellcheck shell=bash
# Puts the tools of environment.yml on the PATH, and installs them first if need be. Source it in the repository's root.
tools=$PWD/target/release-tools
if ! cmp -s packaging/environment.yml "$tools/environment.yml"; then
    command -v micromamba >/dev/null || {
        echo "error: the tools that build a release are installed with micromamba, which is not on the PATH" >&2
        exit 1
    }
    rm -rf "$tools"
    micromamba create --quiet --yes --prefix "$tools" --file packaging/environment.yml
    cp packaging/environment.yml "$tools"
fi
export PATH=$tools/bin:$PATH
