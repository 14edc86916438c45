//! Gets back the layers that a thin bundle left out.

use std::collections::BTreeSet;

use repro_cache::Lease;
use repro_core::{Error, Event, Host, Result};
use repro_envs::{Pins, Policy, Rebuild};
use repro_model::{Digest, LayerId, RecordedEnvironment, RecordedLayer, RemoteFile};

use crate::Recorded;

/// Lists the layers in an order in which they can be built. A base that is no part of the stack comes first.
fn in_order(environment: &RecordedEnvironment) -> impl Iterator<Item = &RecordedLayer> {
    environment.aside.iter().chain(&environment.layers)
}

/// Returns the base on which the scripts of conda packages run.
fn base_of(environment: &RecordedEnvironment) -> Option<&RecordedLayer> {
    environment.layers.first().filter(|first| first.role == repro_model::BASE).or(environment.aside.first())
}

/// Returns the layers that a layer is built on, or `None` if one of them does not come before it.
fn below(environment: &RecordedEnvironment, position: usize, recipe: &Rebuild) -> Option<Vec<RecordedLayer>> {
    let find = |id: &LayerId| in_order(environment).take(position).find(|layer| layer.id == *id).cloned();
    recipe.below().iter().map(find).collect()
}

/// Lists the layers that this release would build again as they are.
pub fn rebuildable(environment: &RecordedEnvironment) -> BTreeSet<Digest> {
    let is_repeatable =
        |layer: &RecordedLayer| Rebuild::of(layer).is_some_and(|recipe| recipe.has_same_recipe());
    // A base outside the stack is not in a full bundle either, so it serves only if it can be built.
    let has_base =
        base_of(environment).is_some_and(|base| base.role == repro_model::BASE || is_repeatable(base));
    let has_ground = |position, recipe: Rebuild| {
        below(environment, position, &recipe).is_some() && (has_base || !recipe.needs_base())
    };
    in_order(environment)
        .enumerate()
        .filter(|(position, layer)| {
            is_repeatable(layer) && Rebuild::of(layer).is_some_and(|recipe| has_ground(*position, recipe))
        })
        .map(|(_, layer)| layer.id.0)
        .collect()
}

/// The layers of a thin run that have to be built.
#[derive(Default)]
pub struct Unbuilt {
    /// Their positions [in order](in_order).
    positions: BTreeSet<usize>,
    /// Their packages.
    pub files: Vec<RemoteFile>,
}

impl Unbuilt {
    /// Adds to `proven` the layers that are at hand, and returns the others.
    pub fn find(run: &Recorded, host: &Host, lease: &Lease, proven: &mut BTreeSet<Digest>) -> Result<Self> {
        let environment = &run.inputs.environment;
        let mut needed = run.needed_trees();
        let mut unbuilt = Self::default();
        // The search goes from the top down, since only a layer that must be built needs a base outside the stack.
        for (position, layer) in Vec::from_iter(in_order(environment)).into_iter().enumerate().rev() {
            let is_lacking = needed.contains(&layer.id.0) && !proven.contains(&layer.id.0);
            let Some(recipe) = Rebuild::of(layer).filter(|_| is_lacking) else { continue };
            let Some(below) = below(environment, position, &recipe) else { continue };
            if recipe.find(&host.session(lease), &below)? {
                proven.insert(layer.id.0);
                continue;
            }
            needed.extend(base_of(environment).filter(|_| recipe.needs_base()).map(|base| base.id.0));
            unbuilt.files.extend(recipe.files()?);
            unbuilt.positions.insert(position);
        }
        host.report(Event::TaskEnded);
        Ok(unbuilt)
    }

    /// Builds the layers from their files, which the lease must hold. A layer that gets another digest takes the
    /// recorded one's place, and the run says so from then on.
    pub fn build(
        self,
        run: &mut Recorded,
        host: &Host,
        lease: &Lease,
        proven: &mut BTreeSet<Digest>,
    ) -> Result<()> {
        let pins = &Pins::detached(None, Policy { offline: true, ..Policy::default() })?;
        let host = Host { pins, ..*host };
        for position in self.positions {
            let environment = run.inputs.environment.clone();
            let Some(layer) = in_order(&environment).nth(position) else { continue };
            let Some(recipe) = Rebuild::of(layer) else { continue };
            let base = base_of(&environment).filter(|_| recipe.needs_base());
            let is_proven =
                |below: &Vec<RecordedLayer>| below.iter().chain(base).all(|one| proven.contains(&one.id.0));
            let below = below(&environment, position, &recipe).filter(is_proven).ok_or_else(|| {
                Error::input(format!("the bundle lacks what its {} layer is built on", layer.role))
            })?;
            let built = recipe.build(&host.session(lease), &below, base);
            host.report(Event::TaskEnded);
            let built = built?;
            proven.insert(built.0);
            if built != layer.id {
                run.inputs.thinned.differing_layers.push(layer.role.clone());
                run.replace_tree(layer.id.0, built.0)?;
            }
        }
        Ok(())
    }
}
