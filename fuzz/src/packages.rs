//! The targets for the files and the versions by which a project asks for packages.

use repro_envs::releases::is_newer;
use repro_envs::{CudaVersion, EnvironmentFile, Requirements, specifier};
use repro_model::Manager;

/// Returns the text as an editor on Windows would save it, unless it already has marks of that.
fn saved_on_windows(text: &str) -> Option<String> {
    (!text.contains(['\r', '\u{feff}'])).then(|| format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

/// The input is read as `environment.yml` and as a plain list. Each must read alike however it is saved.
pub fn environment_file(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let is_valid = |path| {
        let file = EnvironmentFile::parse(path, &text).ok();
        if let Some(saved) = saved_on_windows(&text) {
            assert_eq!(EnvironmentFile::parse(path, &saved).ok(), file);
        }
        file.is_some()
    };
    is_valid("environment.yml") & is_valid("packages.txt")
}

/// The input is a requirements file, and any other file that it names has one package. No line may be lost.
pub fn requirements(data: &[u8]) -> bool {
    let flatten = |text: &str| {
        let read = |path: &std::path::Path| Ok(if path == "a.txt" { text } else { "six" }.into());
        let mut found = Requirements::default();
        found.add("-r a.txt", "fuzz", "".as_ref(), &read).ok().map(|()| found)
    };
    let text = String::from_utf8_lossy(data);
    let found = flatten(&text);
    if let Some(saved) = saved_on_windows(&text) {
        assert_eq!(flatten(&saved), found);
    }
    let Some(found) = found else { return false };
    assert_eq!(found.lines.len() + found.constraints.len() + found.local.len(), found.origins.len());
    true
}

/// The input has a specifier and two versions, one to a line. Bisecting relies on the order of the versions.
pub fn versions(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let [range, one, other] = text.lines().collect::<Vec<_>>()[..] else { return false };
    for manager in [Manager::Conda, Manager::Pypi] {
        assert!(!(is_newer(manager, one, other) && is_newer(manager, other, one)));
    }
    if let Some(cuda) = CudaVersion::parse(one) {
        assert!(cuda.admits(&cuda.to_string()));
    }
    // `&` does not short-circuit, so both parsers see the input.
    specifier::match_spec(&format!("six{range}")).is_ok() & !specifier::excludes(range, one)
}
