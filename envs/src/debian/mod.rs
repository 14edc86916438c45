//! The base layer, from Debian's archive.

mod archive;
mod base;
mod bootstrap;
mod deb;
mod index;
mod mirror;
mod resolve;
mod signature;

use jiff::{SignedDuration, Timestamp};
use repro_cache::Content;
use repro_model::LayerId;

use self::archive::Archive;
pub use self::base::Base;
pub use self::mirror::Mirror;
use crate::session::PATIENCE;
use crate::{Error, Progress, Result, Session, download};

/// Mirrors drop a package once a newer one replaces it, so older lists would lead apt to missing files.
const LISTS_MAX_AGE: SignedDuration = SignedDuration::from_hours(24);

/// The base layer, and a tree with apt's sources and lists if they can be had.
pub fn prepare(session: &Session, base: Base, mirror: &Mirror) -> Result<(LayerId, Option<LayerId>)> {
    let layer_name = format!("base/{base}/{}/recipe-{}", base::ARCHITECTURE, bootstrap::RECIPE);
    let lists_name = format!("apt-lists/{base}/{}/{}", base::ARCHITECTURE, mirror.key());
    let find = || Ok::<_, Error>((session.lease.find(&layer_name)?, session.lease.find(&lists_name)?));
    let id = |named: repro_cache::Named| LayerId(named.content.digest());

    // One process does the work. The others wait, then find it done.
    let mut lock = None;
    let mut waiting = false;
    let (layer, stale_lists) = loop {
        match find()? {
            (Some(layer), Some(lists)) if Timestamp::now().duration_since(lists.since) < LISTS_MAX_AGE => {
                return Ok((id(layer), Some(id(lists))));
            }
            (layer, lists) if lock.is_some() => break (layer.map(id), lists.map(id)),
            _ => lock = session.lease.store().try_lock(&layer_name)?,
        }
        if lock.is_none() {
            if !std::mem::replace(&mut waiting, true) {
                session.task(format!("Waiting for another repro to prepare {base}"))?;
            }
            session.pause(PATIENCE)?;
        }
    };

    session.task(format!("Fetching the package lists of {base}"))?;
    let (layer, lists) = match (layer, Archive::fetch(session, base, mirror)) {
        (Some(layer), Ok(archive)) => (layer, Some(archive.store_lists(session)?)),
        (Some(layer), Err(error @ Error::Download { .. })) => {
            session.warn(format!("apt's package lists could not be refreshed: {error}"));
            (layer, stale_lists)
        }
        (None, Ok(archive)) => {
            let layer = build(session, base, &archive)?;
            session.lease.set_name(&layer_name, Content::Tree(layer.0))?;
            (layer, Some(archive.store_lists(session)?))
        }
        (_, Err(error)) => return Err(error),
    };
    // Naming even stale lists again puts off the next attempt.
    lists.map(|lists| session.lease.set_name(&lists_name, Content::Tree(lists.0))).transpose()?;
    if stale_lists.is_some() {
        session.lease.store().try_collect()?;
    }
    Ok((layer, lists))
}

fn build(session: &Session, base: Base, archive: &Archive) -> Result<LayerId> {
    let plan = resolve::plan(&archive.index(session)?, base)?;
    let mut files: Vec<_> = plan.essential.iter().chain(&plan.rest).map(|package| &package.file).collect();
    files.sort_by_key(|file| std::cmp::Reverse(file.size));
    let bytes = Some(files.iter().map(|file| file.size).sum());
    session
        .observer
        .progress(Progress::Task { title: format!("Downloading {} packages", files.len()), bytes });
    download::each(&files, |file| session.download(file))?;
    bootstrap::run(session, &plan)
}
