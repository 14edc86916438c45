//! Layers from Debian's and Ubuntu's archives, and from other apt repositories.

mod apt;
mod bootstrap;
mod deb;
mod index;
pub mod lists;
mod resolve;
mod signature;
mod suite;

use jiff::ToSpan;
use repro_model::Package;

pub use self::apt::{AptRecipe, STAND_IN};
pub use self::bootstrap::BaseRecipe;
pub use self::suite::{AptSource, root_of};
use crate::address::join;
use crate::{Error, NetworkError, Result, Session, mirror};

/// Downloads the packages from the mirror. Those that it has dropped come from Debian's snapshot service.
fn download(session: &Session, packages: &[Package]) -> Result<()> {
    session.download_packages(packages, |package| {
        let from = |root| session.download_package(package, join(&root, &package.file)?);
        match (from(suite::root_of(session, &package.source)?), package.listed) {
            (Err(gone @ Error::Download { cause: NetworkError::Status(404 | 410), .. }), Some(day)) => {
                // The service has imported a day's lists by the end of the next day.
                let day = day.saturating_add(2.days());
                match from(mirror::snapshot(&session.sources.debian_snapshots, &package.source, day)?) {
                    Err(also @ Error::Download { .. }) => {
                        Err(Error::Unavailable(format!("{gone}\nand {also}")))
                    }
                    result => result,
                }
            }
            (result, _) => result,
        }
    })
}
