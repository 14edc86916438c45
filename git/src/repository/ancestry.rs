//! A commit's author and its first parents.

use repro_core::Result;

use super::Repository;

impl Repository {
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
