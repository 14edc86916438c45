//! Turns a cell's spec into its first stack of layers.

use repro_model::Image;

use crate::environment::with_view;
use crate::{Environment, Result, Session, Spec, toolchain};

impl<'a> Environment<'a> {
    /// Finds or builds every layer that `spec` declares. The session's lease holds them.
    pub fn prepare(session: Session<'a>, cell: &str, spec: &Spec, image: Option<Image>) -> Result<Self> {
        let image = with_view(&session, image)?;
        let spec = match &image {
            Some((_, view)) => &spec.on_image(view, session.lease.store())?,
            None => spec,
        };
        // Planning comes first, so that a toolchain that cannot work is refused before any download.
        let plan = toolchain::Plan::new(spec)?;
        let mut environment = Self::start(session, cell, spec, image)?;
        plan.install(&mut environment, spec)?;
        environment.finish(spec)?;
        Ok(environment)
    }
}
