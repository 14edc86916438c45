#!/usr/bin/env bash
# Installs the program at REPRO_SETUP_URL, if its checksum is REPRO_SETUP_SHA256.
set -euo pipefail

fail() {
    local text=${1//%/%25}
    text=${text//$'\r'/%0D}
    echo "::error title=repro::${text//$'\n'/%0A}"
    exit 1
}

sum_of() {
    sha256sum <"$1" | cut -c-64
}

[ "${RUNNER_OS:-}" = Linux ] || fail "repro runs only on Linux: give this step \`if: runner.os == 'Linux'\`"
url=${REPRO_SETUP_URL:-}
wanted=${REPRO_SETUP_SHA256:-}
wanted=${wanted,,}
[[ $url =~ ^https?:// ]] || fail "the input \`url\` must start with https:// or http://"
[[ $wanted =~ ^[0-9a-f]{64}$ ]] || fail "the input \`sha256\` must be 64 hexadecimal digits"

# A runner that keeps its tools downloads each version once.
folder=${RUNNER_TOOL_CACHE:-$RUNNER_TEMP}/repro/$wanted
mkdir -p "$folder" 2>/dev/null || folder=$RUNNER_TEMP/repro-$wanted
mkdir -p "$folder"
program=$folder/repro
if [ ! -x "$program" ] || [ "$(sum_of "$program")" != "$wanted" ]; then
    command -v curl >/dev/null || fail "this runner needs curl, to download repro"
    partial=$(mktemp "$folder/download.XXXXXX")
    trap 'rm -f "$partial"' EXIT
    curl --fail --silent --show-error --location --globoff --retry 3 --connect-timeout 30 --speed-time 60 \
        --output "$partial" --url "$url" || fail "cannot download $url"
    found=$(sum_of "$partial")
    [ "$found" = "$wanted" ] || fail "$url has the SHA-256 $found, and $wanted is pinned"
    chmod 755 "$partial"
    mv "$partial" "$program"
fi
"$program" --version || fail "the program at $url does not start on this ${RUNNER_ARCH:-} runner"

# Only GitHub's own machines are thrown away after the job. act says that it is one, and runs on someone's own.
restriction=kernel.apparmor_restrict_unprivileged_userns
if [ "$(PATH=$PATH:/usr/sbin sysctl -n "$restriction" 2>/dev/null)" = 1 ]; then
    if [ "${RUNNER_ENVIRONMENT:-}" = github-hosted ] && [ -z "${ACT:-}" ]; then
        sudo -n sysctl -w "$restriction=0" ||
            echo "::warning title=repro::AppArmor's restriction of user namespaces cannot be lifted without sudo"
    else
        echo "AppArmor restricts user namespaces here, and stays as it is. If cells do not start, run \`repro doctor\`."
    fi
fi

echo "$folder" >>"$GITHUB_PATH"
echo "path=$program" >>"$GITHUB_OUTPUT"
