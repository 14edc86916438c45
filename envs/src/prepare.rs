//! Turns a cell's spec into its first stack of layers.

use repro_model::{BASE, Image};

use crate::conda::CondaRecipe;
use crate::debian::{self, BaseRecipe};
use crate::environment::with_view;
use crate::layer::{Recipe, identify};
use crate::runner_image::RUNNER_ROLE;
use crate::toolchain::{Inherited, Plan};
use crate::{Base, CONDA_ROOT, CondaSpec, Environment, Error, Result, Session, Spec, Update};

impl<'a> Environment<'a> {
    /// Finds or builds every layer that `spec` declares. The session's lease holds them.
    pub fn prepare(session: Session<'a>, cell: &str, spec: &Spec, image: Option<Image>) -> Result<Self> {
        let image = with_view(&session, image)?;
        let spec = match &image {
            Some((_, view)) => &spec.on_image(view, session.lease.store())?,
            None => spec,
        };
        let inherited = inherited(&session, cell);
        // Planning comes first, so that a toolchain that cannot work is refused before any download.
        let start = |base| {
            let plan = Plan::new(spec, base, inherited.as_ref())?;
            Ok((plan, Self::start(session, cell, spec, base, image.clone())?))
        };
        let (plan, mut environment) = start_on_either(&session, cell, spec, start)?;
        plan.install(&mut environment, spec)?;
        environment.end_system();
        if inherited.is_some() {
            environment.add_inherited_tools()?;
        } else if image.is_none() {
            environment.add_runner(spec)?;
        }
        if spec.compiler_cache {
            environment.add_ccache()?;
        }
        environment.finish(spec)?;
        Ok(environment)
    }

    /// Adds the tools that release 0.1.0 locked for a job that named them.
    fn add_inherited_tools(&mut self) -> Result<()> {
        let roles = self.session.pins.roles_of(&self.cell);
        let rust = CondaSpec::tool("/opt/repro/rust", ["rust"]);
        for (role, spec) in
            [("conda-root", CondaSpec::conda_root()), ("node", CondaSpec::node(22)), ("rust", rust)]
        {
            if roles.get(role)
                == Some(&CondaRecipe { spec: &spec, base: self.base, base_layer: None }.request())
            {
                let prefix = self.add_conda(role, spec)?.path;
                let is_conda = prefix == CONDA_ROOT;
                self.variables.extend(is_conda.then(|| ("CONDA".into(), CONDA_ROOT.into())));
                self.path.push(format!("{prefix}/{}", if is_conda { "condabin" } else { "bin" }));
            }
        }
        Ok(())
    }
}

/// A cell that release 0.1.0 locked has no runner's layer. While its pins cannot change, it gets what it had then.
fn inherited(session: &Session, cell: &str) -> Option<Inherited> {
    let mut roles = session.pins.roles_of(cell);
    let is_fixed = session.pins.policy.locked || session.pins.policy.offline;
    (is_fixed && roles.contains_key(BASE) && !roles.contains_key(RUNNER_ROLE)).then(|| Inherited {
        apt: roles.remove("apt").unwrap_or_default(),
        links: roles.remove("links").unwrap_or_default(),
    })
}

/// Calls `start` with the base that the lock has, else with Ubuntu, else with the Debian that stands in for it.
fn start_on_either<T>(
    session: &Session,
    cell: &str,
    spec: &Spec,
    start: impl Fn(Base) -> Result<T>,
) -> Result<T> {
    let [wanted, stand_in] = spec.bases();
    let start_as_stand_in = |why: &str| {
        session.note(format!("{stand_in} stands in for {}, {why}", spec.labels.join(", ")));
        start(stand_in)
    };
    if wanted == stand_in {
        return if spec.base.is_some() {
            start(wanted)
        } else {
            start_as_stand_in("because this CUDA needs it")
        };
    }
    let pins = session.pins;
    let own = pins.release_in(cell, BASE);
    // A new cell follows the others.
    let is_locked =
        |base: &Base| own.map_or_else(|| pins.has_layer(&identify(&BaseRecipe(*base)).1), |own| own == *base);
    match spec.bases().into_iter().find(is_locked).filter(|_| pins.policy.update != Update::Everything) {
        Some(base) if base == wanted => return start(wanted),
        Some(_) => return start_as_stand_in("as repro.lock says: `repro lock --update` tries Ubuntu again"),
        None if pins.policy.locked => return start(wanted),
        None => {}
    }
    let answers = if pins.policy.offline { Ok(()) } else { debian::probe(session, wanted) };
    match answers.and_then(|()| start(wanted)) {
        Err(
            cause @ (Error::Download { .. }
            | Error::InvalidIndex(_)
            | Error::Offline(_)
            | Error::Task { .. }
            | Error::Unpack { .. }
            | Error::Unsolvable { .. }
            | Error::Untrusted { .. }
            | Error::WrongDigest { .. }),
        ) => start_as_stand_in(&format!("because {wanted} is not to be had: {cause}")),
        started => started,
    }
}
