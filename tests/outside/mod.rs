//! First builds against mocks of the outside services, and how a user chooses and checks those services.

mod archives;
mod git;
mod pypi;
mod registry;
mod settings;

/// The tests of a silent server wait this long for it, in place of a minute.
const SHORT_PATIENCE: (&str, &str) = ("REPRO_PATIENCE", "10s");
