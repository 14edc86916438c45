//! Infers from the user's repository what the server has, without using the network.

use std::collections::HashSet;

use repro_cache::{Content, Lease};
use repro_core::Result;
use repro_model::Digest;

use crate::command::Git;
use crate::repository::{Refs, Target};
use crate::{Repository, Revision};

/// GitHub's limit on the commits in a push's payload.
const MAX_COMMITS: usize = 2048;

/// What pushing the user's work to one ref would do.
#[derive(Debug, Clone)]
pub struct Push {
    /// The commit that the ref had before, or `None` if the ref is new.
    pub before: Option<String>,
    /// The id and the message of each pushed commit, with the oldest first.
    pub commits: Vec<(String, String)>,
}

impl Push {
    pub fn to(git_ref: &str, revision: &Revision) -> Result<Self> {
        let last = (revision.sha.clone(), revision.message.clone());
        let edits = revision.head_message.clone().map(|message| (revision.head.clone(), message));
        // If nothing is known of the server, or it has the commit already, the last commit counts as the push.
        let mut push = Self {
            before: revision.parent.clone(),
            commits: Vec::from_iter([last].into_iter().chain(edits)),
        };
        if git_ref.starts_with("refs/tags/") {
            return Ok(Self { before: None, ..push });
        }
        let Some(repository) = revision.repository.as_ref().filter(|_| revision.remote.is_some()) else {
            return Ok(push);
        };
        let tip = revision.pushed(git_ref);
        let known = tip.or(revision.pushed(&revision.default_ref()));
        let commits = match known {
            Some(known) if known.commit == revision.head => Vec::new(),
            _ => commits_beyond(repository, &revision.head, known)?,
        };
        if tip.is_none() || !commits.is_empty() {
            push.before = tip.map(|tip| tip.commit.clone());
        }
        if !commits.is_empty() {
            push.commits = commits;
        }
        Ok(push)
    }
}

fn commits_beyond(
    repository: &Repository,
    head: &str,
    known: Option<&Target>,
) -> Result<Vec<(String, String)>> {
    let options = ["--topo-order", "--reverse", "--encoding=UTF-8", "--format=%B%x00"];
    let git = repository.git("rev-list").args(options).args([&format!("-{MAX_COMMITS}"), head]);
    let text = git.args(known.map(|known| format!("^{}", known.commit))).args(["--"]).text()?;
    let commit = |entry: &str| {
        let (id, message) = entry.trim_start().strip_prefix("commit ")?.split_once('\n')?;
        Some((id.into(), message.trim_end().into()))
    };
    Ok(text.split('\0').filter_map(commit).collect())
}

/// Returns the server's branches and tags. In a project without a remote, only the default branch counts as pushed.
pub fn pushed_refs(repository: &Repository, revision: &Revision, lease: &Lease) -> Result<Refs> {
    let mut tags = revision.refs.clone();
    tags.retain(|name, _| name.starts_with("refs/tags/"));
    let (branches, tags) = match &revision.remote {
        Some(remote) => {
            let tips = remote.branches.values().map(|tip| &*tip.commit);
            (remote.branches.clone(), pushed_tags(repository, &remote.name, tags, tips, lease)?)
        }
        None => {
            let default = revision.refs.get_key_value(&revision.default_ref());
            let tips = default.map(|(_, tip)| &*tip.commit).into_iter().chain([&*revision.sha]);
            let tags = tags_within(repository, tags, tips, lease)?;
            (default.map(|(name, tip)| (name.clone(), tip.clone())).into_iter().collect(), tags)
        }
    };
    Ok(branches.into_iter().chain(tags).collect())
}

/// Returns the tags of a submodule's clone that its server presumably has, given that it has `commit`.
pub fn tags_of_submodule(repository: &Repository, commit: &str, lease: &Lease) -> Result<Refs> {
    let format = "--format=%(refname) %(objectname) %(*objectname)";
    let listing = repository.git("for-each-ref").args([format, "refs/tags", "refs/remotes/origin"]).text()?;
    let entry = |line: &str| {
        let mut fields = line.split_whitespace();
        let name = fields.next()?.to_owned();
        let object = fields.next()?;
        Some((name, Target { object: object.into(), commit: fields.next().unwrap_or(object).into() }))
    };
    let (tags, branches): (Refs, Refs) =
        listing.lines().filter_map(entry).partition(|(name, _)| name.starts_with("refs/tags/"));
    tags_within(repository, tags, branches.values().map(|tip| &*tip.commit).chain([commit]), lease)
}

/// Returns the tags that the remote has. git does not track that, so a remote that is a local folder is asked, and
/// any other is presumed to have the tags within the history of its branches.
fn pushed_tags<'t>(
    repository: &Repository,
    remote: &str,
    mut tags: Refs,
    tips: impl Iterator<Item = &'t str>,
    lease: &Lease,
) -> Result<Refs> {
    if tags.is_empty() {
        return Ok(tags);
    }
    let url = repository.git("config").args(["--get", &format!("remote.{remote}.url")]).answer()?;
    let folder = url
        .zip(repository.work_tree.as_ref())
        .map(|(url, root)| root.join(url.trim_start_matches("file://")));
    let listing = folder.filter(|folder| folder.is_dir()).and_then(|folder| {
        let git = Git::isolated("/nonexistent".as_ref(), None, "ls-remote").env("GIT_ALLOW_PROTOCOL", "file");
        git.args(["--tags"]).args([folder]).text().ok()
    });
    let Some(listing) = listing else { return tags_within(repository, tags, tips, lease) };
    let theirs: HashSet<(&str, &str)> = listing.lines().filter_map(|line| line.split_once('\t')).collect();
    tags.retain(|name, target| theirs.contains(&(&target.object, name)));
    Ok(tags)
}

/// Returns the tags of commits in the history of `tips`. Walking a long history is slow, so the answer is stored.
fn tags_within<'t>(
    repository: &Repository,
    mut tags: Refs,
    tips: impl Iterator<Item = &'t str>,
    lease: &Lease,
) -> Result<Refs> {
    if tags.is_empty() {
        return Ok(tags);
    }
    let tagged: String = tags.values().map(|target| format!("{}\n", target.commit)).collect();
    let question: String = tips.map(|tip| format!("^{tip}\n")).chain([tagged.clone()]).collect();
    let name = format!("git/tags/{}", Digest::of(repository.shallow()? + &question).hex());
    let answer = match lease.find(&name)? {
        Some(named) => {
            String::from_utf8_lossy(&lease.store().read_object(named.content.digest())?).into_owned()
        }
        None => {
            let beyond = repository.git("rev-list").args(["--stdin"]).input(question.into()).text()?;
            let beyond: HashSet<&str> = beyond.lines().collect();
            let kinds = repository.git("cat-file").args(["--batch-check=%(objectname) %(objecttype)"]);
            let kinds = kinds.input(tagged.into()).text()?;
            let commits = kinds.lines().filter_map(|line| line.strip_suffix(" commit"));
            let answer = commits.filter(|id| !beyond.contains(id)).collect::<Vec<_>>().join("\n");
            let batch = lease.batch()?;
            let content = Content::Object(batch.add(answer.as_bytes())?.0);
            batch.commit(content)?;
            lease.set_name(&name, content)?;
            answer
        }
    };
    let within: HashSet<&str> = answer.lines().collect();
    tags.retain(|_, target| within.contains(&*target.commit));
    Ok(tags)
}
