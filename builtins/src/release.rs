//! Which release of an action a step names, and the releases that GitHub has retired.

use repro_core::SourceFile;
use repro_workflow::{ActionRef, Diagnostic, Spanned, Step, StepBody};

/// A major and a minor version. A tag such as `v4` moves, so it counts as the last minor version.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Release(pub u32, pub u32);

/// The retired releases. Each row has an action, its first retired release, and the first that works again.
const RETIRED: [(&str, Release, Release); 6] = [
    ("actions/cache", Release(1, 0), Release(3, 4)),
    ("actions/cache", Release(4, 0), Release(4, 2)),
    ("actions/download-artifact", Release(1, 0), Release(4, 0)),
    ("actions/upload-artifact", Release(1, 0), Release(4, 0)),
    // These two depend on a retired version of artifacts.
    ("actions/deploy-pages", Release(1, 0), Release(4, 0)),
    ("actions/upload-pages-artifact", Release(0, 0), Release(3, 0)),
];

/// Shortens `owner/repository/folder` to `owner/repository`.
pub fn repository_of(action: &str) -> String {
    action.split('/').take(2).collect::<Vec<_>>().join("/")
}

impl Release {
    /// Reads the release from the step's ref. If the ref is a commit, reads it from the comment after the ref.
    pub fn of(step: &Step, file: &SourceFile) -> Option<Self> {
        let StepBody::Uses { action: Spanned { value: ActionRef::Remote { git_ref, .. }, span }, .. } =
            &step.body
        else {
            return None;
        };
        let comment = || Some(file.source.get(span.end..)?.lines().next()?.split_once('#')?.1);
        let names = if git_ref.len() == 40 { comment()? } else { git_ref };
        names.split([' ', '=', '@', '/']).find_map(|word| {
            let mut numbers = word.trim_start_matches('v').split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next().flatten().unwrap_or(u32::MAX)))
        })
    }
}

/// Returns a warning for each step that uses a retired release.
pub fn retired(steps: &[Step], file: &SourceFile) -> Vec<Diagnostic> {
    let warning = |step: &Step| {
        let StepBody::Uses { action, .. } = &step.body else { return None };
        let ActionRef::Remote { name, .. } = &action.value else { return None };
        let repository = repository_of(name).to_lowercase();
        let release = Release::of(step, file)?;
        let (_, _, Release(major, _)) = RETIRED
            .iter()
            .find(|(known, first, end)| *known == repository && (*first..*end).contains(&release))?;
        let message = format!("GitHub has retired {}, and fails a job that uses it", action.value);
        Some(Diagnostic::warning(action.span, message).hint(format!("use {name}@v{major} or later")))
    };
    steps.iter().filter_map(warning).collect()
}

#[cfg(test)]
mod tests {
    use repro_workflow::JobBody;

    use super::*;

    #[test]
    fn only_retired_releases_get_a_warning() {
        let commit = "a".repeat(40);
        for (uses, is_retired) in [
            ("actions/cache@v2", true),
            ("actions/cache@v3", false),
            ("actions/cache/save@v3.3.1", true),
            ("actions/cache@v4.0.2", true),
            ("actions/cache@v4.2.0", false),
            ("Actions/Upload-Artifact@v3", true),
            ("actions/upload-artifact@v4", false),
            ("actions/upload-artifact@main", false),
            (&format!("actions/download-artifact@{commit} # v3.0.2"), true),
            (&format!("actions/download-artifact@{commit}"), false),
            ("actions/checkout@v1", false),
        ] {
            let source = format!("on: push\njobs:\n  a:\n    runs-on: x\n    steps:\n    - uses: {uses}\n");
            let file = SourceFile::parse("ci.yml".into(), source);
            let JobBody::Steps(body) = &file.workflow.as_ref().unwrap().jobs[0].body else {
                panic!("no steps")
            };
            assert_eq!(retired(&body.steps, &file).len(), usize::from(is_retired), "{uses}");
        }
    }
}
