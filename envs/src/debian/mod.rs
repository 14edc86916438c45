//! Layers from Debian's and Ubuntu's archives, and from other apt repositories.

mod apt;
mod bootstrap;
mod deb;
mod index;
pub mod lists;
mod resolve;
mod signature;
mod suite;
mod trim;

use jiff::ToSpan;
use jiff::civil::Date;
use repro_model::Package;
use url::Url;

pub use self::apt::{AptRecipe, STAND_IN, Unregistered};
pub use self::bootstrap::BaseRecipe;
pub use self::suite::{AptSource, dated_root_of, probe};
pub use self::trim::trim_lists;
use crate::address::join;
use crate::{Error, NetworkError, Result, Session, mirror};

/// What the lock calls the archives of Debian and Ubuntu.
pub const ARCHIVES: [&str; 3] = ["debian", "debian-security", "ubuntu"];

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
        let mut causes = gone.to_string();
        for root in snapshots(session, &package.source, day)? {
            match from(root) {
                Err(also @ Error::Download { .. }) => causes += &format!("\nand {also}"),
                result => return result,
            }
        }
        Err(Error::Unavailable(causes))
    })
}

/// Returns the addresses of the snapshots of an archive that may have a file which it listed on that day.
fn snapshots(session: &Session, archive: &str, day: Date) -> Result<Vec<Url>> {
    let after = |days: i32| day.saturating_add(days.days());
    let (service, days) = match archive {
        // A file that was listed during a day was there at its end, or else at its start.
        "ubuntu" => (
            &session.sources.ubuntu_snapshots,
            [1, 0].map(|days| after(days).max(suite::FIRST_UBUNTU_SNAPSHOT)).into(),
        ),
        // The service has imported a day's lists by the end of the next day.
        _ => (&session.sources.debian_snapshots, vec![after(2)]),
    };
    days.into_iter().map(|day| mirror::snapshot(service, archive, day)).collect()
}

/// Returns the user's mirror of one of the [`ARCHIVES`], and then the snapshots for a file that was `listed` there.
/// Any other archive has no addresses.
pub fn archive_roots(session: &Session, archive: &str, listed: Option<Date>) -> Result<Vec<Url>> {
    if !ARCHIVES.contains(&archive) {
        return Ok(Vec::new());
    }
    let dated = listed.map(|day| snapshots(session, archive, day)).transpose()?;
    Ok([vec![suite::root_of(session, archive)?], dated.unwrap_or_default()].concat())
}
