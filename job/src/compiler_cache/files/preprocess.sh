#!/bin/bash -p
# Usage: preprocess COMPILER ARGUMENT...
# ccache runs the preprocessor through this script, and hashes all that it prints. If it fails, ccache just compiles.
#
# Preprocessed text lacks comments, spacing and macros, on which warnings depend. So this also prints the sources as they
# are written, and the options.
set -o pipefail

printf '%s\n' "$@" "$CCC_OVERRIDE_OPTIONS" "$NVCC_PREPEND_FLAGS" "$NVCC_APPEND_FLAGS" "$NVCC_CCBIN" >&2

# shellcheck disable=SC2016
SHOW='
function show(file,  line, status) {
    if (seen[file]++) return
    while ((status = (getline line < file)) > 0) {
        if (line ~ /\.(include|incbin)[ \t]+\\?"/) exit failed = 1
        print line > "/dev/stderr"
    }
    if (status < 0) exit failed = 1
    close(file)
    shown++
}
END { exit failed || !shown }'

if [[ $1 == */nvcc ]]; then
    # `nvcc -E` shows one pass for one card. `-M` lists the files of all passes, the host's among them.
    options=()
    for word; do
        [[ $word == -E ]] || options+=("$word")
    done
    # shellcheck disable=SC2016
    "${options[@]}" -M | awk "$SHOW"'{ for (i = NR == 1 ? 3 : 1; i <= NF; i++) if ($i != "\\") show($i) }' || exit
    exec "$@"
fi

# The first marker names the source. The flag 1 enters a header, and with 3 that is one of the system's, which gets no warnings.
# shellcheck disable=SC2016
"$@" | awk "$SHOW"'
{ print }
/^# [0-9]+ "[^<]/ && (!shown || /" 1$/) { show(substr($0, index($0, "\"") + 1, match($0, /"( 1)?$/) - index($0, "\"") - 1)) }'
