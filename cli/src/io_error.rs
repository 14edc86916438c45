//! Names the operation in an I/O error that has no path to show.

use std::io;

use repro_core::Error;

/// Returns a function that turns an error into "cannot `action`: cause".
pub fn cannot<E: Into<io::Error>>(action: &str) -> impl Fn(E) -> Error + Copy {
    move |cause| {
        let cause = cause.into();
        Error::Io(io::Error::new(cause.kind(), format!("cannot {action}: {cause}")))
    }
}
