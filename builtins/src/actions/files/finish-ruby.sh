#!/bin/sh
# Arranges conda-forge's Ruby as a plain build. $1 is its prefix.
set -eu
cd "$1"

# This file sends gems to a folder that Ruby searches only in an activated conda environment.
rm -f etc/gemrc

# The programs of Ruby's libraries, such as openssl and tput, must not stand in for the system's.
for program in bin/*; do
    grep -qF "\"$program\"" conda-meta/ruby-[0-9]*.json || rm "$program"
done

# Extensions are compiled by the system's tools, without conda's flags. They keep the headers in the prefix, because
# the process has loaded those libraries.
# shellcheck disable=SC2016
sed -i -E \
    -e '/CONFIG\["[A-Z_]+"\] =/s#"([^" ]*/)?[a-z0-9_]+-conda[a-z0-9_]*-linux-gnu-#"#' \
    -e 's#(CONFIG\["(MJIT_)?CC"\] = ")cc#\1gcc#' \
    -e 's#(CONFIG\["CXX"\] = ")c\+\+#\1g++#' \
    -e 's#(CONFIG\["CFLAGS"\] = ).*#\1"$(cflags) -fPIC"#' \
    -e 's#(CONFIG\["CXXFLAGS"\] = ).*#\1"-O3 -g"#' \
    -e 's#(CONFIG\["CPPFLAGS"\] = ).*#\1"-I$(includedir) $(DEFS) $(cppflags)"#' \
    lib/ruby/*/*/rbconfig.rb
