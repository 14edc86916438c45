//! A commit's author and its ancestors.

use repro_core::Result;

use super::Repository;

/// A commit, as a line of a log shows it.
#[derive(Debug, Clone)]
pub struct LoggedCommit {
    pub id: String,
    pub parents: Vec<String>,
    pub author: String,
    /// The day on which it was committed, as `YYYY-MM-DD`.
    pub day: String,
    pub subject: String,
}

impl Repository {
    /// Lists `tip` and its first parents, as far as `base` lacks them. The oldest comes first.
    pub fn first_parents_since(&self, base: &str, tip: &str) -> Result<Vec<LoggedCommit>> {
        let format = "--format=%H%x00%P%x00%an%x00%cs%x00%s%x00";
        let options = ["--first-parent", "--reverse", "--encoding=UTF-8", format, "--end-of-options"];
        let text = self.git("rev-list").args(options).args([&format!("{base}..{tip}"), "--"]).text()?;
        let commit = |line: &str| {
            let [id, parents, author, day, subject, _] = line.split('\0').collect::<Vec<_>>()[..] else {
                return None;
            };
            let parents = parents.split_whitespace().map(String::from).collect();
            Some(LoggedCommit {
                id: id.into(),
                parents,
                author: author.into(),
                day: day.into(),
                subject: subject.into(),
            })
        };
        Ok(text.lines().filter_map(commit).collect())
    }

    /// Returns the last of `tip` and its first parents that was committed by this time.
    pub fn commit_at(&self, time: impl std::fmt::Display, tip: &str) -> Result<Option<String>> {
        let before = format!("--before={time}");
        let options = ["--first-parent", "--max-count=1", &before, "--end-of-options", tip, "--"];
        Ok(Some(self.git("rev-list").args(options).text()?).filter(|commit| !commit.is_empty()))
    }

    /// Returns the name of a commit's author, and up to `limit` of its first parents, the nearest first.
    pub fn author_and_ancestors(&self, commit: &str, limit: usize) -> Result<(String, Vec<String>)> {
        let count = format!("--max-count={}", limit + 1);
        // The dot keeps git from leaving out the line of an empty name.
        let options = ["--first-parent", &count, "--encoding=UTF-8", "--format=.%an", "--end-of-options"];
        let text = self.git("rev-list").args(options).args([commit, "--"]).text()?;
        let author = text.lines().find_map(|line| line.strip_prefix('.')).unwrap_or_default();
        let commits = text.lines().filter_map(|line| line.strip_prefix("commit "));
        let mut ancestors: Vec<String> = commits.skip(1).map(String::from).collect();
        if ancestors.is_empty() {
            // A shallow clone hides the parents of its last commit, but the commit's object still names them.
            let object = self.git("cat-file").args(["commit", commit]).text()?;
            let mut headers = object.lines().take_while(|line| !line.is_empty());
            ancestors.extend(headers.find_map(|line| line.strip_prefix("parent ")).map(String::from));
        }
        Ok((author.into(), ancestors))
    }
}
