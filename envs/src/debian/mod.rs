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
use self::suite::dated_root_of;
pub use self::suite::{AptSource, probe, root_for, root_of};
pub use self::trim::trim_lists;
use crate::address::join;
use crate::{Base, Error, Mirror, NetworkError, Result, Session, base, mirror};

/// What the lock calls the archives of Debian and Ubuntu.
pub const ARCHIVES: [&str; 3] = ["debian", "debian-security", "ubuntu"];

/// Downloads the packages from the mirror. Those that it has dropped come from the distribution's snapshot service.
fn download(session: &Session, packages: &[Package]) -> Result<()> {
    session.download_packages(packages, |package| {
        let from = |root| session.download_package(package, join(&root, &package.file)?);
        let mut first = suite::root_of(session.sources, &package.source)?;
        let Some(day) = package.listed else { return from(first) };
        let mut others = snapshots(session, &package.source, day)?;
        // Where the snapshot service is the mirror too, asking for today's files first would waste a paced request on
        // each file of a release that has ended.
        let is_debians = package.source.starts_with("debian");
        let is_old = base::ended().any(|(_, last)| day <= last);
        if is_debians && is_old && session.sources.debian == Mirror::Snapshots {
            others.push(first);
            first = others.remove(0);
        }
        let mut causes = match from(first) {
            Err(gone @ Error::Download { cause: NetworkError::Status(404 | 410), .. }) => gone.to_string(),
            result => return result,
        };
        for root in others {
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
        // The service has imported a day's lists by the end of the next day. A release that ended before then may
        // have lost its files.
        _ => {
            let last_days = base::ended().map(|(_, last)| last).filter(|last| *last < after(2));
            let (soon, earlier): (Vec<Date>, Vec<Date>) = last_days.partition(|last| *last >= day);
            (&session.sources.debian_snapshots, [soon, vec![after(2)], earlier].concat())
        }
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
    Ok([vec![suite::root_of(session.sources, archive)?], dated.unwrap_or_default()].concat())
}

/// Returns the addresses of one of the [`ARCHIVES`] for the steps of a cell on `own`. The first is that of its base,
/// and the others serve containers of other releases.
pub fn roots_for_steps(session: &Session, archive: &str, own: Base) -> Result<Vec<Url>> {
    let mut roots = vec![dated_root_of(session, archive, own)?];
    if archive != "ubuntu" {
        let of_ended = base::ended().map(|(base, _)| root_for(session.sources, archive, base));
        for root in [suite::root_of(session.sources, archive)].into_iter().chain(of_ended) {
            let root = root?;
            if !roots.contains(&root) {
                roots.push(root);
            }
        }
    }
    Ok(roots)
}
