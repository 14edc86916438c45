//! `--keep`, `watch` and `cp`.

mod building;
mod entering;
mod faults;

use crate::support::Project;

const KEEP: &str = "--keep";

/// A C project whose steps say when they run, and whose program prints the word of `word.h`.
fn c_project() -> Project {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: echo "> configure"; mkdir build; cp rules build/Makefile; echo FLAVOUR=plain >> $GITHUB_ENV
        - {name: Build, run: make -sC build}
        - {name: Test, run: 'echo "> $FLAVOUR $(build/app)"'}"#,
    );
    let rules =
        "app: a.o b.o\n\tcc $^ -o $@\n%.o: ../%.c\n\techo '> $*'; cc -g -c $(abspath $<)\nb.o: ../word.h\n";
    project.write("rules", rules).write("word.h", "#define WORD \"one\"\n");
    project.write("a.c", "void say(void);\nint main(void) { say(); }\n");
    project.write("b.c", "#include <stdio.h>\n#include \"word.h\"\nvoid say(void) { puts(WORD); }\n");
    project.commit("sources");
    project
}
