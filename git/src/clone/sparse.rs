//! The patterns of a sparse checkout. We write them ourselves, since `git sparse-checkout` differs between versions.

use std::collections::BTreeSet;
use std::path::Path;

use repro_model::CheckoutOptions;

/// Returns the text of `.git/info/sparse-checkout`.
pub fn patterns(options: &CheckoutOptions) -> String {
    if !options.is_cone {
        return options.sparse.iter().map(|pattern| format!("{pattern}\n")).collect();
    }
    let folders =
        options.sparse.iter().filter_map(|name| repro_core::plain_path(name.trim_matches('/').as_ref()));
    let folders: BTreeSet<_> = folders.filter(|folder| !folder.as_os_str().is_empty()).collect();
    let is_outermost = |folder: &&Path| !folder.ancestors().skip(1).any(|above| folders.contains(above));
    let whole: Vec<&Path> = folders.iter().map(AsRef::as_ref).filter(is_outermost).collect();
    // A cone has the files that lie directly in each folder above its own.
    let parents: BTreeSet<&Path> = whole.iter().flat_map(|folder| folder.ancestors().skip(1)).collect();
    let mut text = String::from("/*\n!/*/\n");
    for parent in parents.into_iter().map(escaped).filter(|parent| !parent.is_empty()) {
        text += &format!("/{parent}/\n!/{parent}/*/\n");
    }
    text.extend(whole.into_iter().map(|folder| format!("/{}/\n", escaped(folder))));
    text
}

fn escaped(folder: &Path) -> String {
    let escape = |letter: char| "*?[\\".contains(letter).then_some('\\').into_iter().chain([letter]);
    folder.to_string_lossy().chars().flat_map(escape).collect()
}
