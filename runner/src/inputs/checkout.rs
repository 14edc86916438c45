//! Makes checkouts: of the project as it is now, or of another repository.

use std::path::Path;

use repro_builtins::CheckoutRequest;
use repro_cache::Lease;
use repro_core::{Error, FolderKind, HOME, Host, StepError, StepResult, store_folder};
use repro_git::{Address, Cloner, ORIGIN_MOUNT, Source, Upstream, Wanted, short_ref};
use repro_job::{Checkout, CheckoutSite};
use repro_model::{Digest, SourceCheckout};
use repro_plan::{JobSpec, Plan, Trigger};

/// The user's project, under the event of one workflow.
#[derive(Clone, Copy)]
pub struct LiveProject<'a> {
    pub plan: &'a Plan,
    pub source: &'a Source<'a>,
    pub trigger: &'a Trigger,
}

/// The repository that a request names, on its server.
pub fn address_of(request: &CheckoutRequest) -> StepResult<Address> {
    let CheckoutRequest { repository, server, .. } = request;
    Address::parse(&format!("{}/{repository}", server.trim_end_matches('/')))
        .filter(|_| repository.split('/').filter(|part| !part.is_empty()).count() == 2)
        .ok_or_else(|| {
            StepError::failed(format!("`{repository}` on `{server}` is not a repository: write OWNER/NAME"))
        })
}

/// Whether the request names the project. The working tree stands for a pull request's `head`, wherever that lives.
pub fn names_project(request: &CheckoutRequest, spec: &JobSpec, head: &str) -> bool {
    let own =
        spec.context.values.get("github").map(|github| github.get("repository").text()).unwrap_or_default();
    [&own, head].iter().any(|name| name.eq_ignore_ascii_case(&request.repository))
}

/// One checkout that is being made.
pub struct Staging<'a> {
    pub host: &'a Host<'a>,
    pub lease: &'a Lease<'a>,
    pub request: &'a CheckoutRequest,
    pub site: &'a CheckoutSite<'a>,
}

impl Staging<'_> {
    pub fn of_other(&self) -> StepResult<Checkout> {
        let Self { host, request, .. } = *self;
        let address = address_of(request)?;
        let should_stop = || self.site.limits.stop().is_some();
        let upstream = Upstream::remote(host, &address, request.token.clone(), &should_stop)?;
        let wanted = upstream.find(&request.git_ref).ok_or_else(|| self.no_such_ref(""))?;
        self.clone_from(&upstream, &wanted, &address, None)
    }

    pub fn of_project(&self, project: LiveProject) -> StepResult<Checkout> {
        let LiveProject { plan, source, trigger } = project;
        let request = self.request;
        let named = address_of(request)?;
        let event = trigger.refs(&source.revision);
        let unpushed = || self.no_such_ref(". Only what is on `origin` counts: push or fetch it first");
        let (upstream, wanted) = source.find(&event, &request.git_ref)?.ok_or_else(unpushed)?;
        let mut checkout =
            self.clone_from(&upstream, &wanted, plan.project.origin.as_ref().unwrap_or(&named), Some(plan))?;
        match source.write_origin(&event, self.site.origin, &|| self.site.limits.stop().is_some()) {
            Err(error @ Error::Git { .. }) => {
                checkout.warning = Some(format!("steps cannot fetch from `origin`: {error}"))
            }
            written => written?,
        }
        let tested = &trigger.tested;
        let is_head = checkout.commit == tested.head;
        if is_head || tested.merge.as_ref() == Some(&checkout.commit) {
            checkout.is_under_test = true;
            checkout.how = Some(SourceCheckout {
                options: request.options.clone(),
                git_ref: checkout.git_ref.clone(),
                commit: checkout.commit.clone(),
                is_head: is_head && tested.merge.is_some(),
            });
            if source.revision.edits.is_any {
                checkout.message = message(&format!("{} with your edits", request.repository), &wanted);
            }
        }
        Ok(checkout)
    }

    fn no_such_ref(&self, advice: &str) -> StepError {
        let CheckoutRequest { repository, git_ref, .. } = self.request;
        StepError::failed(format!("{repository} has no branch, tag or full commit id `{git_ref}`{advice}"))
    }

    /// `own` is the plan of the project, if the repository is that.
    fn clone_from(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        own: Option<&Plan>,
    ) -> StepResult<Checkout> {
        let Self { host, lease, request, site } = *self;
        let cloner = Cloner {
            host,
            lease,
            options: &request.options,
            mtime: site.mtime.into(),
            written: &Default::default(),
            token: request.token.as_deref().map(|token| (request.server.trim_end_matches('/'), token)),
            should_stop: &|| site.limits.stop().is_some(),
            has_server: own.is_none_or(|plan| plan.project.origin.is_some()),
        };
        // The store must not get a file that holds a secret.
        let stored = match own.filter(|_| site.screen.is_empty()) {
            Some(plan) => {
                cloner.through_store(upstream, wanted, address, &plan.project.root, &site.limits)?
            }
            None => None,
        };
        let mut left_out = Vec::new();
        let (folder, tree) = match stored {
            Some(stored) => stored,
            None => {
                let folder = lease.directory("checkout")?;
                cloner.clone(upstream, wanted, address, own.map(|_| ORIGIN_MOUNT), &folder)?;
                let mut tree = Digest([0; 32]);
                if site.needs_tree {
                    let shown = Path::new(HOME).join(&request.destination);
                    let kept = store_folder(
                        lease,
                        &folder,
                        &shown,
                        FolderKind::Timeless,
                        site.screen.clone(),
                        &site.limits,
                    )?;
                    tree = kept.tree;
                    left_out = kept.left_out;
                }
                // The index gets its times only now, so that the stored tree is the same in every run.
                cloner.refresh()?;
                (folder, tree)
            }
        };
        Ok(Checkout {
            folder,
            tree,
            git_ref: wanted.name.clone().unwrap_or_default(),
            commit: wanted.target.commit.clone(),
            left_out,
            message: message(&request.repository, wanted),
            warning: None,
            is_under_test: false,
            how: None,
            needs_refresh: false,
        })
    }
}

fn message(what: &str, wanted: &Wanted) -> String {
    let git_ref = short_ref(wanted.name.as_deref().unwrap_or_default());
    format!("Checked out {what} at {:.10} {git_ref}", wanted.target.commit).trim_end().into()
}
