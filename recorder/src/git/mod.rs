//! git's servers. Under `--as-of`, a branch is where it stood on that day.
//!
//! In version 2 of git's protocol, a client lists the refs and may then ask for any commit. So only the list is changed.
//! The recorder fetches the commits itself, by the route and with the login of the step's request.

mod packets;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::process::Command;

use hyper::StatusCode;
use hyper::body::Bytes;
use jiff::Timestamp;

use self::packets::{FLUSH, packet};
pub use self::packets::{Packets, copy_pack};
use crate::call::{Answer, Body, Outcome, Refusal, Request};
use crate::{Fault, Recorder};

/// Limits a list of refs, and a request once it is unpacked.
const MAX_DOCUMENT_BYTES: u64 = 256 << 20;
const MAX_PACK_BYTES: u64 = 4 << 30;
/// Today's tips stay on offer below this, because a step may clone and then check out a later commit. They are named by
/// their commits, since `git ls-remote URL main` matches any name that ends so.
const TODAY: &str = "refs/heads/as-of-today/";

/// Returns a request's body without its compression.
pub fn decoded<'b>(request: &Request, body: &'b [u8]) -> Cow<'b, [u8]> {
    let mut plain = Vec::new();
    let is_unpacked = request.header("content-encoding") == "gzip"
        && flate2::read::GzDecoder::new(body).take(MAX_DOCUMENT_BYTES).read_to_end(&mut plain).is_ok();
    if is_unpacked { plain.into() } else { body.into() }
}

pub fn lists_refs(request: &Request, body: &[u8]) -> bool {
    request.url.path().ends_with("/git-upload-pack")
        && Packets(&decoded(request, body)).any(|packet| packet.trim_ascii() == b"command=ls-refs")
}

/// Splits a line of the list into its commit and the rest, if it is of a branch or of `HEAD`.
fn branch(line: &str) -> Option<(&str, &str)> {
    let (commit, rest) = line.split_once(' ')?;
    let name = rest.split(' ').next()?;
    let is_commit = commit.len() >= 40 && commit.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_commit && (name == "HEAD" || name.starts_with("refs/heads/"))).then_some((commit, rest))
}

/// Maps each commit to its time and its first parent.
struct History<'t>(HashMap<&'t str, (i64, Option<&'t str>)>);

impl<'t> History<'t> {
    /// Reads the output of `git rev-list --timestamp --parents`.
    fn parse(listing: &'t str) -> Self {
        let commit = |line: &'t str| {
            let mut words = line.split(' ');
            let time = words.next()?.parse().ok()?;
            Some((words.next()?, (time, words.next())))
        };
        Self(listing.lines().filter_map(commit).collect())
    }

    /// Follows the first parents, since a merged commit is older than its arrival on the branch.
    fn at(&self, tip: &'t str, moment: Timestamp) -> Option<&'t str> {
        let mut line = std::iter::successors(Some(tip), |commit| self.0.get(commit)?.1);
        line.find(|commit| self.0.get(commit).is_some_and(|(time, _)| *time <= moment.as_second()))
    }
}

/// Rewrites the lines of a list of refs, with the commit that `then` gives for each tip. A branch with none is left out.
fn dated_list<'l>(lines: &[&'l str], then: impl Fn(&str) -> Option<&'l str>) -> String {
    let mut dated = String::new();
    let mut moved = BTreeSet::new();
    for line in lines {
        let Some((tip, rest)) = branch(line) else {
            dated += &packet(line);
            continue;
        };
        dated.extend(then(tip).map(|commit| packet(&format!("{commit} {rest}"))));
        moved.extend(Some(tip).filter(|_| then(tip) != Some(tip) && rest.starts_with("refs/")));
    }
    dated.extend(moved.into_iter().map(|tip| packet(&format!("{tip} {TODAY}{tip}"))));
    dated + FLUSH
}

/// Runs git in a repository of our own, with none of the user's settings.
fn git(folder: &Path, arguments: &[&str], mut input: File) -> io::Result<String> {
    input.rewind()?;
    let mut command = Command::new("git");
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_DIR", folder);
    let output = command.args(arguments).stdin(input).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

fn undated(request: &Request, cause: impl Display) -> Refusal {
    Refusal::Fatal(Fault::Undated(format!("the history of {} cannot be read: {cause}", request.url)))
}

impl Recorder<'_> {
    /// Answers a request for the list of refs.
    pub(crate) fn refs_as_of(
        &self,
        request: &Request,
        body: Bytes,
        moment: Timestamp,
    ) -> Outcome<Answer<'_>> {
        let mut answer = self.forward(request, Some(body.into()))?;
        let (StatusCode::OK, Body::Stream(stream)) = (answer.status, &mut answer.body) else {
            return Ok(answer);
        };
        let mut listing = Vec::new();
        if stream.take(MAX_DOCUMENT_BYTES).read_to_end(&mut listing).is_err()
            || !listing.ends_with(FLUSH.as_bytes())
        {
            return Err(Refusal::Unreachable(format!("the list of refs of {} is cut", request.url)));
        }
        let lines: Vec<_> =
            Packets(&listing).filter(|line| !line.is_empty()).map(String::from_utf8_lossy).collect();
        let lines: Vec<&str> = lines.iter().map(|line| line.trim_end()).collect();
        let branches = || lines.iter().filter_map(|line| branch(line));
        let tips: BTreeSet<&str> = branches().map(|(tip, _)| tip).collect();
        self.date_tips(request, tips.clone(), moment)?;
        let commit_of = |tip| Some((tip, self.state().dated_tips.get(tip)?.clone()?));
        let known: HashMap<&str, String> = tips.into_iter().filter_map(commit_of).collect();
        let then = |tip: &str| known.get(tip).map(String::as_str);
        // An empty clone is no error to git, and a step might then test nothing.
        let dated = if branches().any(|(tip, rest)| rest.starts_with("HEAD") && then(tip).is_none()) {
            self.state()
                .notice(format!("{} has no commit of that day, so it comes as it is today", request.url));
            listing.clone()
        } else {
            dated_list(&lines, then).into_bytes()
        };
        answer.body = Body::Exact(self.bodies.add(&dated)?);
        Ok(answer.with("content-length", &dated.len().to_string()))
    }

    /// Finds the commit of the day for each of the tips that the run has not met yet.
    fn date_tips(&self, request: &Request, mut tips: BTreeSet<&str>, moment: Timestamp) -> Outcome<()> {
        tips.retain(|tip| !self.state().dated_tips.contains_key(*tip));
        let Some(first) = tips.first() else { return Ok(()) };
        let format = format!("object-format={}", if first.len() == 64 { "sha256" } else { "sha1" });
        let pack = self.fetch_commits(request, &tips, &format)?;
        let folder = self.bodies.lease.directory("commits")?;
        let mut starts = self.bodies.scratch()?;
        tips.iter().try_for_each(|tip| writeln!(starts, "{tip}"))?;
        let listed = git(&folder, &["init", "--bare", &format!("--{format}")], self.bodies.scratch()?)
            .and_then(|_| git(&folder, &["index-pack", "--stdin"], pack))
            .and_then(|_| git(&folder, &["rev-list", "--stdin", "--timestamp", "--parents"], starts));
        fs_err::remove_dir_all(folder)?;
        let listed = listed.map_err(|cause| undated(request, cause))?;
        let history = History::parse(&listed);
        let dated: Vec<_> =
            tips.iter().map(|tip| ((*tip).into(), history.at(tip, moment).map(String::from))).collect();
        self.state().dated_tips.extend(dated);
        Ok(())
    }

    /// Returns a pack with the commits that `tips` lead to.
    fn fetch_commits(&self, request: &Request, tips: &BTreeSet<&str>, format: &str) -> Outcome<File> {
        let mut request = request.clone();
        request.headers.remove("content-length");
        request.headers.remove("content-encoding");
        let [command, format, done] = ["command=fetch", format, "done"].map(packet);
        let wants: String = tips.iter().map(|tip| packet(&format!("want {tip}"))).collect();
        // A server that cannot leave out the files refuses the first request.
        for filter in [packet("filter tree:0"), String::new()] {
            let body = format!("{command}{format}0001{wants}{filter}{done}{FLUSH}");
            let Body::Stream(answer) = self.forward(&request, Some(body.into()))?.body else { continue };
            let mut answer = io::BufReader::new(answer).take(MAX_PACK_BYTES);
            let mut pack = self.bodies.scratch()?;
            let has_pack = copy_pack(&mut answer, &mut pack);
            if answer.limit() == 0 {
                return Err(undated(&request, "it is over 4 GiB"));
            } else if has_pack.map_err(|cause| undated(&request, cause))? {
                return Ok(pack);
            }
        }
        Err(undated(&request, "the server sent no commits"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_goes_back_along_first_parents_and_tags_stay() {
        let [root, side, merge, young] = ["a", "b", "c", "d"].map(|digit| digit.repeat(40));
        let commits = format!("300 {merge} {root} {side}\n150 {side} {root}\n100 {root}\n400 {young}\n");
        let listed = [
            format!("{merge} HEAD symref-target:refs/heads/main"),
            format!("{merge} refs/heads/main"),
            format!("{side} refs/heads/side"),
            format!("{young} refs/heads/pages"),
            format!("{merge} refs/tags/v2"),
        ];
        let lines = listed.each_ref().map(String::as_str);
        let history = History::parse(&commits);
        let tips = [&merge, &side, &young]
            .map(|tip| (tip.as_str(), history.at(tip, Timestamp::from_second(200).unwrap())));
        let dated = dated_list(&lines, |tip| HashMap::from(tips)[tip]);
        let lines: Vec<_> =
            Packets(dated.as_bytes()).map(|line| str::from_utf8(line).unwrap().trim_end()).collect();
        let expected = [
            &format!("{root} HEAD symref-target:refs/heads/main"),
            &format!("{root} refs/heads/main"),
            &listed[2],
            &listed[4],
            &format!("{merge} {TODAY}{merge}"),
            &format!("{young} {TODAY}{young}"),
            "",
        ];
        assert_eq!(lines, expected);
    }
}
