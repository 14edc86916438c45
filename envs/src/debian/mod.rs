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

pub use self::apt::{AptRecipe, STAND_IN, Unregistered};
pub use self::bootstrap::BaseRecipe;
pub use self::suite::{AptSource, dated_root_of, probe};
use crate::address::join;
use crate::{Error, NetworkError, Result, Session, mirror};

/// Downloads the packages from the mirror. Those that it has dropped come from the distribution's snapshot service.
fn download(session: &Session, packages: &[Package]) -> Result<()> {
    session.download_packages(packages, |package| {
        let from = |root| session.download_package(package, join(&root, &package.file)?);
        let (gone, day) = match (from(suite::root_of(session, &package.source)?), package.listed) {
            (Err(gone @ Error::Download { cause: NetworkError::Status(404 | 410), .. }), Some(day)) => {
                (gone, day)
            }
            (result, _) => return result,
        };
        let after = |days: i32| day.saturating_add(days.days());
        let (service, days) = match package.source.as_str() {
            // A file that was listed during a day was there at its end, or else at its start.
            "ubuntu" => (
                &session.sources.ubuntu_snapshots,
                [1, 0].map(|days| after(days).max(suite::FIRST_UBUNTU_SNAPSHOT)).into(),
            ),
            // The service has imported a day's lists by the end of the next day.
            _ => (&session.sources.debian_snapshots, vec![after(2)]),
        };
        let mut causes = gone.to_string();
        for day in days {
            match from(mirror::snapshot(service, &package.source, day)?) {
                Err(also @ Error::Download { .. }) => causes += &format!("\nand {also}"),
                result => return result,
            }
        }
        Err(Error::Unavailable(causes))
    })
}
