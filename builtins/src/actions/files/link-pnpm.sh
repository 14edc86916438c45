#!/bin/bash
# Writes the commands `pnpm` and `pnpx` of the prefix $1 into the folder $2. $3 is the input `standalone`.
# The prefix has a Node.js of its own, which goes last on PATH, so that it serves only if the job has none.
mkdir -p "$2"
for name in pnpm pnpx; do
    program=$1/bin/$name
    [ -e "$program" ] || continue
    # pnpm 11 needs a recent Node.js, so the real action makes it standalone unasked. pnpm 12 is a native program.
    interpreter=
    if [[ $3 == true || $1 == */11.* ]] && [ "$(head -c 2 "$program")" = '#!' ]; then
        interpreter=$1/bin/node
    fi
    # shellcheck disable=SC2016
    printf '#!/bin/sh\nPATH=$PATH:%s/bin exec %s %s "$@"\n' "$1" "$interpreter" "$program" >"$2/$name"
    chmod +x "$2/$name"
done
