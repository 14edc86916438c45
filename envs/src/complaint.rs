//! Reads which packages a solver blames when it finds no solution.

use repro_model::Package;

/// Splits a solver's error output into the words that could be package names, spelled as the solver wrote them.
/// A `+` is part of a name, as in `g++`.
pub fn names_in_complaint(complaint: &str) -> impl Iterator<Item = &str> {
    complaint
        .split(|letter: char| !letter.is_alphanumeric() && !"-_.+".contains(letter))
        .filter(|word| !word.is_empty())
}

/// Removes the pins that `complaint` names, or all of them if it names none. Returns false if there was no pin
/// left to remove, so that solving again cannot help.
pub fn release_pins(preferred: &mut Vec<Package>, complaint: &str) -> bool {
    let names: Vec<&str> = names_in_complaint(complaint).collect();
    let before = preferred.len();
    preferred.retain(|package| !names.contains(&package.name.as_str()));
    if preferred.len() == before {
        preferred.clear();
    }
    before > 0
}
