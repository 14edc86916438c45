//! Reads an index for the host, as a step's installer would get it before any pin narrows it.

use std::net::Ipv4Addr;

use hyper::Method;
use repro_cache::Lease;
use repro_cache::Object;
use repro_model::Release;
use url::Url;

use crate::bodies::Blob;
use crate::call::{Outcome, Refusal, Request, text};
use crate::pypi_page::{ACCEPTED, Page};
use crate::{Authority, Recorder, Settings};

/// Has a recorder's mirrors, logins and guards, and no sandbox.
pub struct IndexReader<'a>(Recorder<'a>);

impl<'a> IndexReader<'a> {
    pub fn new(lease: &'a Lease<'a>, settings: Settings) -> repro_cache::Result<Self> {
        Recorder::new(lease, settings, Authority::of_store(lease)?, Ipv4Addr::LOCALHOST).map(Self)
    }

    fn fetch(&self, url: &Url) -> Outcome<(Blob, hyper::HeaderMap, Url)> {
        let request =
            Request { method: Method::GET, url: url.clone(), headers: Default::default(), system: None };
        self.0.fetch(&request.with("accept", ACCEPTED).with_own_agent())
    }

    /// Lists a release for each file of the project on a page of a Python index. An error gives the cause.
    pub fn python_releases(&self, page: &Url, project: &str) -> Result<Vec<Release>, String> {
        let read = || {
            let (blob, headers, url) = self.fetch(page)?;
            Ok(Page::read(&self.0.bodies.read(blob)?, text(&headers, "content-type"), &url))
        };
        let files = read().map_err(describe)?.map(|page| page.files).unwrap_or_default();
        let release = |file: &crate::pypi_page::File| {
            let [_, version, _] = file.identity().filter(|[name, ..]| name == project)?;
            let day = file.uploaded().map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::UTC).date());
            Some(Release { version, day })
        };
        Ok(files.iter().filter_map(release).collect())
    }

    /// Fetches a conda channel's `repodata.json`, compressed if the channel has it so. An error gives the cause.
    pub fn conda_index(&self, beside: &Url) -> Result<Object<'_>, String> {
        let fetch = |name| self.fetch(&beside.join(name).unwrap_or(beside.clone()));
        let (blob, ..) = fetch("repodata.json.zst").or_else(|_| fetch("repodata.json")).map_err(describe)?;
        self.0.bodies.open(blob.digest).map_err(|error| error.to_string())
    }
}

fn describe(refusal: Refusal) -> String {
    match refusal {
        Refusal::Denied(cause) | Refusal::Unreachable(cause) => cause,
        Refusal::Status(status, _) => format!("the index answered with status {}", status.as_u16()),
        Refusal::Fatal(fault) => format!("{fault:?}"),
    }
}
