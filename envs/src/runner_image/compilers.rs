//! Each version of gcc and clang as tools: the distribution's where it has that version, else conda-forge's.

use super::tool::Tool;
use crate::conda::SUBDIR;
use crate::toolchain::{CONDA_CLANG, CONDA_GCC};
use crate::{Base, Compiler};

pub const GCC_COMMANDS: [&str; 7] = ["gcc", "g++", "cpp", "gcov", "gcc-ar", "gcc-nm", "gcc-ranlib"];
pub const CLANG_COMMANDS: [&str; 5] = ["clang", "clang++", "clang-format", "clang-tidy", "run-clang-tidy"];

/// The tool is named after the first of its commands.
fn with_commands(names: &[&str], version: u32) -> Tool {
    Tool {
        name: format!("{}-{version}", names[0]),
        commands: names.iter().map(|name| format!("/usr/bin/{name}-{version}")).collect(),
        ..Tool::default()
    }
}

pub fn gcc(version: u32, base: Base) -> Vec<Tool> {
    if base.release().gcc.contains(&version) {
        return vec![
            Tool { apt: vec![format!("g++-{version}")], ..with_commands(&GCC_COMMANDS, version) },
            Tool { apt: vec![format!("gfortran-{version}")], ..with_commands(&["gfortran"], version) },
        ];
    }
    let mut conda = Vec::from(["gxx", "gfortran"].map(|part| format!("{part}_impl_{SUBDIR}={version}")));
    conda.push(format!("sysroot_{SUBDIR}=2.17"));
    let commands = [&GCC_COMMANDS[..], &["gfortran"]].concat();
    vec![Tool { conda, finish: format!("plain_gcc {version}"), ..with_commands(&commands, version) }]
}

pub fn clang(version: u32, base: Base) -> Vec<Tool> {
    let mut tools = [0..2, 2..3, 3..5].map(|part| with_commands(&CLANG_COMMANDS[part], version));
    let [compiler, format, tidy] = &mut tools;
    let own = Compiler::Clang(version);
    compiler.optional = own.runtimes(base);
    if base.release().clang.contains(&version) {
        compiler.apt = own.apt_packages(base);
        format.apt = vec![format.name.clone()];
        tidy.apt = vec![tidy.name.clone()];
    } else {
        compiler.conda = vec![compiler.name.clone()];
        compiler.finish = format!("conda_clang {version} \"$prefix\" {}", own.gcc_of_headers(base));
        format.conda = vec![format!("clang-format={version}")];
        tidy.conda = vec![format!("clang-tools={version}"), compiler.name.clone()];
    }
    tools.into()
}

/// Lists the compilers that the base's archive lacks, whether or not the runner has them.
pub fn from_conda(base: Base) -> impl Iterator<Item = Tool> {
    let gcc = CONDA_GCC.flat_map(move |version| gcc(version, base));
    gcc.chain(CONDA_CLANG.flat_map(move |version| clang(version, base))).filter(|tool| !tool.conda.is_empty())
}
