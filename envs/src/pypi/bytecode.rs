//! Compiles Python sources, since a run's own bytecode is thrown away with it.

use std::path::Path;

use walkdir::WalkDir;

use crate::Result;
use crate::workshop::{Task, Workshop};

/// What a process has compiled before shows in its output, so the split must not depend on the machine.
const PROCESSES: usize = 4;

/// Compiles the new sources in `site-packages` that have no bytecode. `on_host` is where they lie.
pub fn compile_bytecode(workshop: &mut Workshop, prefix: &str, python: &str, on_host: &Path) -> Result<()> {
    let minor: Vec<&str> = python.split('.').take(2).collect();
    let (library, tag) = (on_host.join("lib"), format!("cpython-{}.pyc", minor.concat()));
    let mut lists = [const { String::new() }; PROCESSES];
    let entries = WalkDir::new(library).follow_root_links(false).sort_by_file_name().into_iter().flatten();
    let sources = entries.filter(|entry| {
        let path = entry.path();
        let compiled =
            || path.with_file_name("__pycache__").join(Path::new(entry.file_name()).with_extension(&tag));
        let is_source =
            entry.file_type().is_file() && path.extension().is_some_and(|extension| extension == "py");
        is_source && path.iter().any(|part| part == "site-packages") && !compiled().exists()
    });
    for (index, source) in sources.enumerate() {
        let inside = source.path().strip_prefix(on_host).unwrap_or(source.path());
        lists[index % PROCESSES] += &format!("{prefix}/{}\n", inside.display());
    }
    let mut tasks = Vec::new();
    for (index, list) in lists.iter().enumerate().filter(|(_, list)| !list.is_empty()) {
        workshop.write(&format!("sources-{index}"), list)?;
        // Packages ship files for other versions of Python, which do not compile.
        let script = r#""$1/bin/python" -S -W ignore -m compileall -qq -i "sources-$2" || true"#;
        tasks.push(Task::script("Compiling Python bytecode", script, [prefix.to_owned(), index.to_string()]));
    }
    workshop.run_together(tasks).map(drop)
}
