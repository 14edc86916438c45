//! `repro trust`

use repro_core::Error;
use repro_git::Project;
use repro_server::{Provider, Trust, Trusts};
use serde_json::json;

use super::serve::open;
use crate::args::{self, Global, TrustCommand};
use crate::failure::{Exit, Failure, SUCCESS};
use crate::ui::{self, plain};

pub fn run(global: &Global, arguments: &args::Trust) -> Exit {
    let trusts = Trusts::new(open(&arguments.storage)?.into());
    match &arguments.command {
        TrustCommand::Add { provider, project, repository_id, audience, issuer } => {
            let (provider, usual) = match provider {
                args::Provider::Github => (Provider::GitHub, Some(repro_envs::defaults::GITHUB_OIDC_ISSUER)),
                args::Provider::Gitlab => (Provider::GitLab, None),
            };
            let unnamed = || {
                Error::with_hint("GitLab needs --issuer", "give your instance's address, as in CI_SERVER_URL")
            };
            let mut trust = Trust {
                id: String::new(),
                project: Project::id_of(project),
                provider,
                issuer: issuer.as_deref().or(usual).ok_or_else(unnamed)?.into(),
                repository_id: repository_id.to_string(),
                audience: audience.clone(),
            };
            trusts.add(&mut trust).map_err(Failure::of_server)?;
            let Trust { id, project, issuer, .. } = &trust;
            let text = format!(
                "Jobs of repository {repository_id} at {issuer} may now work on {project} (trust {id})"
            );
            ui::answer(global.json, &trust, &plain(&text));
        }
        TrustCommand::List => {
            let all = trusts.list().map_err(Failure::of_server)?;
            let titles = ["ID", "PROJECT", "PROVIDER", "REPOSITORY", "ISSUER", "AUDIENCE"];
            ui::answer(global.json, &all, &ui::titled_table(&titles, all.iter().map(row)));
        }
        TrustCommand::Remove { id } => {
            let trust = trusts.remove(id).map_err(Failure::of_server)?;
            ui::answer(global.json, &trust, &format!("The trust {} is removed", trust.id));
        }
    }
    Ok(SUCCESS)
}

fn row(Trust { id, project, provider, issuer, repository_id, audience }: &Trust) -> Vec<String> {
    [id, project, json!(provider).as_str().unwrap_or_default(), repository_id, issuer, audience]
        .map(plain)
        .into()
}
