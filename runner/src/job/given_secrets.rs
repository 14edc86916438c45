//! Which of the user's secrets a cell gets. Files are screened only for those, since any other is in them by chance.

use std::collections::HashSet;
use std::path::PathBuf;

use super::Request;
use crate::output::Masker;
use crate::{Error, Result};

impl Request<'_> {
    /// It hides every secret, and screens for those that the cell is given.
    pub(super) fn masker_of_job(&self) -> Result<Masker> {
        let named = self.named_secrets();
        let all = self.masker()?;
        // A caller may pass a secret as a part of another.
        let is_given = |secret: &&String| named.iter().any(|value| value.contains(*secret));
        let (given, others): (Vec<_>, Vec<_>) = all.given().iter().partition(is_given);
        if others.is_empty() || self.may_check_out(&others)? {
            return Ok(all);
        }
        let mut masker = Masker::default();
        given.into_iter().try_for_each(|secret| masker.add(secret)).map_err(Error::input)?;
        others.into_iter().try_for_each(|secret| masker.hide(secret)).map_err(Error::input)?;
        Ok(masker)
    }

    /// The values of those that the job's expressions can read. As on GitHub, every job has the token.
    fn named_secrets(&self) -> Vec<&str> {
        let parts = || self.cell.workflow.model().env.iter().chain([&self.cell.job().written]);
        if parts().any(|part| part.reads_all_of("secrets")) {
            return self.secrets().values().collect();
        }
        let names = parts().flat_map(|part| part.properties_of("secrets")).map(|name| name.value);
        let names: HashSet<String> = names.chain(["GITHUB_TOKEN".into()]).collect();
        names.iter().filter_map(|name| self.secrets().get(name)).collect()
    }

    /// Whether the cell may get one of these with the user's edits, as from an untracked file of secrets.
    fn may_check_out(&self, secrets: &[&String]) -> Result<bool> {
        if let Some(repeat) = self.repeat {
            // A replay takes no new file. A resumed run takes all of the working tree.
            return Ok(!repeat.is_replay());
        }
        let mut masker = Masker::default();
        secrets.iter().try_for_each(|secret| masker.add(secret)).map_err(Error::input)?;
        let screen = masker.screen();
        let is_file = |path: &&PathBuf| path.symlink_metadata().is_ok_and(|found| found.is_file());
        let files = self.source.edits.changed.iter().filter(is_file);
        Ok(files
            .filter_map(|path| std::fs::File::open(path).ok())
            .any(|file| screen.may_be_within(file, &())))
    }
}
