# shellcheck shell=sh
# Unlike Debian's, this file leaves PATH alone, so login shells keep what steps added to it.

if [ -n "${PS1-}" ] && [ -n "${BASH-}" ]; then
    # shellcheck source=/dev/null
    . /etc/bash.bashrc
fi

for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        # shellcheck source=/dev/null
        . "$script"
    fi
done
unset script
