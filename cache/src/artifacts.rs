//! Artifacts: named trees that the runs of one build share.

use jiff::Timestamp;
use repro_model::{Digest, RunId, RunRecord};
use rusqlite::Row;
use serde::Serialize;

use crate::index::{amount, now, time};
use crate::{Content, Lease, Result, Store, Totals};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Artifact {
    pub id: i64,
    pub name: String,
    #[serde(skip)]
    pub project: String,
    /// The run that uploaded the artifact. It is empty if several did, so that restarting one of them does not
    /// delete the artifact.
    pub run: String,
    #[serde(rename = "digest")]
    pub tree: Digest,
    #[serde(flatten)]
    pub totals: Totals,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
}

/// What to do if the build already has an artifact of that name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IfPresent {
    Refuse,
    Replace,
    Merge,
}

impl Lease<'_> {
    /// Makes an artifact of a tree that the lease holds. Returns `None` if [`IfPresent::Refuse`] applies.
    pub fn add_artifact(
        &self,
        run: &RunRecord,
        name: &str,
        tree: Digest,
        expires: Timestamp,
        if_present: IfPresent,
    ) -> Result<Option<Artifact>> {
        self.add_artifact_of((&run.project, &run.build, &run.id), name, tree, expires, if_present)
    }

    /// Like [`Lease::add_artifact`], for a run whose record the store may lack.
    pub fn add_artifact_of(
        &self,
        (project, build, run): (&str, &RunId, &RunId),
        name: &str,
        mut tree: Digest,
        expires: Timestamp,
        if_present: IfPresent,
    ) -> Result<Option<Artifact>> {
        let _deferred = self.store.defer_collection()?;
        let _one_at_a_time = self.store.lock("artifacts")?;
        let find = || Result::<_>::Ok(self.artifacts(build)?.into_iter().find(|known| known.name == name));
        let mut content = self.store.read_tree(tree)?;
        let mut run = run.as_str();
        match (find()?, if_present) {
            (Some(_), IfPresent::Refuse) => return Ok(None),
            (Some(earlier), IfPresent::Merge) => {
                content = self.store.read_tree(earlier.tree)?.overlaid(content)?;
                tree = self.add_tree(&content)?;
                run = if earlier.run == run { run } else { "" };
            }
            _ => {}
        }
        let Totals { files, bytes } = content.totals();
        let row = (
            project,
            build.as_str(),
            name,
            run,
            tree.0,
            files.cast_signed(),
            bytes.cast_signed(),
            now(),
            expires.as_millisecond(),
        );
        self.store
            .index
            .execute("INSERT OR REPLACE INTO artifacts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)?;
        find()
    }

    /// Returns the artifacts of the run's build. An imported run has only its own, which last as long as the run is
    /// kept.
    pub fn artifacts_of(&self, run: &RunRecord) -> Result<Vec<Artifact>> {
        if run.imported.is_none() {
            return self.artifacts(&run.build);
        }
        let own = |(name, tree): (&String, &Digest)| {
            self.require(Content::Tree(*tree))?;
            let totals = self.store.read_tree(*tree)?.totals();
            Ok(Artifact {
                id: 0,
                name: name.clone(),
                project: run.project.clone(),
                run: run.id.to_string(),
                tree: *tree,
                totals,
                created: run.started,
                expires: None,
            })
        };
        run.artifacts.iter().map(own).collect()
    }

    /// Returns the build's unexpired artifacts, sorted by name, and holds them.
    pub fn artifacts(&self, build: &RunId) -> Result<Vec<Artifact>> {
        let _deferred = self.store.defer_collection()?;
        let query = "SELECT id, name, run, tree, files, bytes, created, expires, project FROM artifacts
                     WHERE build = ? AND expires > ? ORDER BY name";
        let artifacts = self.store.index.rows(query, (build.as_str(), now()), artifact)?;
        for artifact in &artifacts {
            self.hold(Content::Tree(artifact.tree))?;
        }
        Ok(artifacts)
    }
}

impl Store {
    pub fn drop_artifact(&self, id: i64) -> Result<()> {
        self.index.execute("DELETE FROM artifacts WHERE id = ?", [id]).map(drop)
    }
}

fn artifact(row: &Row) -> rusqlite::Result<Artifact> {
    Ok(Artifact {
        id: row.get(0)?,
        name: row.get(1)?,
        project: row.get(8)?,
        run: row.get(2)?,
        tree: Digest(row.get(3)?),
        totals: Totals { files: amount(row, 4)?, bytes: amount(row, 5)? },
        created: time(row, 6)?,
        expires: Some(time(row, 7)?),
    })
}
