//! Builds a recorded layer again from its packages, for a thin bundle.
//!
//! The record may be a stranger's. So its parameters are checked first, and the result never gets the name under which
//! the user's own builds look for a layer.

use repro_cache::Content;
use repro_model::{
    Digest, FileLocation, LayerId, Package, RecipeParameters, RecordedLayer, RemoteFile, SOURCE,
};

use crate::address::join;
use crate::base::ARCHITECTURE;
use crate::conda::{self, CondaRecipe};
use crate::debian::{ARCHIVES, AptRecipe, BaseRecipe, Unregistered};
use crate::layer::{Recipe, digest_of, identity_of, inputs_of, name_of};
use crate::pins::Pinned;
use crate::pypi::{self, PipRecipe};
use crate::{Base, CondaSpec, Error, Layer, Prefix, Requirements, Result, Session};

/// conda packages are unpacked and linked on the host, so only those of channels that review them are taken from a
/// record. Anyone can open another channel.
const CHANNELS: [&str; 7] = ["conda-forge", "bioconda", "defaults", "main", "r", "nvidia", "pytorch"];

/// A recorded layer whose recipe can run again.
pub struct Rebuild<'r> {
    layer: &'r RecordedLayer,
    parameters: &'r RecipeParameters,
}

impl<'r> Rebuild<'r> {
    /// Returns `None` if the layer cannot be built from its record, or should not be.
    pub fn of(layer: &'r RecordedLayer) -> Option<Self> {
        let parameters = layer.parameters.as_ref()?;
        let are_from = |packages: &[Package], sources: &[&str]| {
            packages.iter().all(|package| is_plain(package) && sources.contains(&package.source.as_str()))
        };
        let is_sound = match parameters {
            RecipeParameters::Base { release } => {
                Base::named(release).is_some() && are_from(&layer.packages, &ARCHIVES)
            }
            RecipeParameters::Apt { below, .. } => !below.is_empty() && are_from(&layer.packages, &ARCHIVES),
            RecipeParameters::Conda { prefix, .. } => {
                is_prefix(prefix) && are_from(&layer.packages, &CHANNELS)
            }
            // A source package is compiled, which need not give the same bytes twice.
            RecipeParameters::Pip { below, prefix, uv } => {
                !below.is_empty()
                    && is_prefix(prefix)
                    && are_from(uv, &CHANNELS)
                    && are_from(&layer.packages, &["pypi"])
                    && layer.packages.iter().all(|package| package.build != SOURCE)
            }
        };
        is_sound.then_some(Self { layer, parameters })
    }

    /// Whether this release has the version of the recipe that built the layer.
    pub fn has_same_recipe(&self) -> bool {
        self.version() == self.layer.recipe
    }

    fn version(&self) -> u32 {
        match self.parameters {
            RecipeParameters::Base { .. } => BaseRecipe(self.release()).version(),
            RecipeParameters::Apt { .. } => self.apt_recipe(&[]).version(),
            RecipeParameters::Conda { .. } => self.conda_recipe(&self.conda_spec(), None).version(),
            RecipeParameters::Pip { .. } => pypi::RECIPE,
        }
    }

    /// The layers that this one is built on.
    pub fn below(&self) -> &'r [LayerId] {
        match self.parameters {
            RecipeParameters::Apt { below, .. } | RecipeParameters::Pip { below, .. } => below,
            RecipeParameters::Base { .. } | RecipeParameters::Conda { .. } => &[],
        }
    }

    /// Whether building installs conda packages, whose scripts run on a base.
    pub fn needs_base(&self) -> bool {
        match self.parameters {
            RecipeParameters::Conda { .. } => true,
            RecipeParameters::Pip { uv, .. } => !uv.is_empty(),
            RecipeParameters::Base { .. } | RecipeParameters::Apt { .. } => false,
        }
    }

    /// Lists the files that building needs.
    pub fn files(&self) -> Result<Vec<RemoteFile>> {
        let of_conda = |package: &Package| {
            let url = join(&conda::public_address(&package.source)?, &package.file)?.into();
            Ok(package.at(FileLocation::Address { url }))
        };
        let packages = self.layer.packages.iter();
        match self.parameters {
            RecipeParameters::Base { .. } | RecipeParameters::Apt { .. } => {
                Ok(packages.map(|package| package.at(package.in_archive())).collect())
            }
            RecipeParameters::Conda { .. } => packages.map(of_conda).collect(),
            RecipeParameters::Pip { uv, .. } => {
                let of_pypi = |package: &Package| {
                    let project = package.name.clone();
                    Ok(package.at(FileLocation::Pypi { project, file: package.file.clone(), url: None }))
                };
                packages.map(of_pypi).chain(uv.iter().map(of_conda)).collect()
            }
        }
    }

    /// Makes the lease hold the layer, if it is known to come of the recorded packages: because this store built it
    /// from them, or because the user's own lock says so. The record's word alone would let it name any tree.
    pub fn find(&self, session: &Session, below: &[RecordedLayer]) -> Result<bool> {
        let RecordedLayer { id, key, request, recipe, packages, .. } = self.layer;
        let kind = match self.parameters {
            RecipeParameters::Base { .. } => "base",
            RecipeParameters::Apt { .. } => "apt",
            RecipeParameters::Conda { .. } => "conda",
            RecipeParameters::Pip { .. } => "pip",
        };
        let identity = identity_of(kind, request, below.iter().map(|layer| layer.inputs));
        let built = session.lease.find(&name_of(*recipe, inputs_of(identity, packages)))?;
        if built.is_some_and(|named| named.content.digest() == id.0) {
            return Ok(true);
        }
        let Pinned::Exactly(locked) = session.pins.find("", "", key, false) else { return Ok(false) };
        let meter = session.server_meter(&format!("the {kind} layer"));
        Ok(locked.digest == Some(*id)
            && inputs_of(identity, &locked.packages) == inputs_of(identity, packages)
            && session.lease.obtain(&[Content::Tree(id.0)], &meter)?)
    }

    /// Builds the layer on `below`. The lease must hold those layers, the `base` and the [files](Self::files), and the
    /// session must be offline.
    pub fn build(
        &self,
        session: &Session,
        below: &[RecordedLayer],
        base: Option<&RecordedLayer>,
    ) -> Result<LayerId> {
        let base = base.filter(|_| self.needs_base());
        let packages = &self.layer.packages;
        // The name covers all that can shape the result, so one record cannot choose what another gets.
        let ground: Vec<LayerId> = below.iter().chain(base).map(|layer| layer.id).collect();
        let python = below.last().map(|layer| &layer.packages);
        let all = (ARCHITECTURE, self.version(), self.parameters, packages, ground, python);
        let name = format!("layer/rebuilt/{}", digest_of(&all).hex());
        let _lock = session.exclusively(&name, &self.layer.role)?;
        if let Some(known) = session.lease.find(&name)? {
            return Ok(LayerId(known.content.digest()));
        }
        let check_out = |layer| Layer::recorded(session, layer);
        let layers = below.iter().map(check_out).collect::<Result<Vec<_>>>()?;
        let id = match self.parameters {
            RecipeParameters::Base { .. } => BaseRecipe(self.release()).build(session, packages)?,
            RecipeParameters::Apt { .. } => self.apt_recipe(&layers).build(session, packages)?,
            RecipeParameters::Conda { .. } => self
                .conda_recipe(&self.conda_spec(), base.map(check_out).transpose()?)
                .build(session, packages)?,
            RecipeParameters::Pip { prefix, uv, .. } => {
                let absent = || Error::Invalid("the run's record names no Python for its pip layer".into());
                let prefix =
                    &Prefix { path: prefix.clone(), layer: layers.last().ok_or_else(absent)?.clone() };
                let uv = (!uv.is_empty()).then(|| build_uv(session, uv, base)).transpose()?;
                let requirements = &Requirements::default();
                PipRecipe { requirements, prefix, below: layers, uv, uv_pins: Vec::new() }
                    .build(session, packages)?
            }
        };
        session.lease.set_name(&name, Content::Tree(id.0))?;
        Ok(id)
    }

    /// Only a base's recipe builds with its release. The others need one to resolve, so any will do for them.
    fn release(&self) -> Base {
        match self.parameters {
            RecipeParameters::Base { release } => Base::named(release),
            _ => None,
        }
        .unwrap_or(Base::Debian13)
    }

    fn apt_recipe<'l>(&self, below: &'l [Layer]) -> AptRecipe<'l> {
        let mut recipe = AptRecipe {
            base: self.release(),
            below,
            packages: Vec::new(),
            optional: Vec::new(),
            sources: &[],
            provided: None,
            unregistered: None,
        };
        if let RecipeParameters::Apt { provided, scripts, .. } = self.parameters.clone() {
            recipe.provided = provided;
            recipe.unregistered = scripts.map(|[prepare, finish]| Unregistered { prepare, finish });
        }
        recipe
    }

    fn conda_spec(&self) -> CondaSpec {
        let blank = CondaSpec::tool("", [""; 0]);
        match self.parameters.clone() {
            RecipeParameters::Conda { prefix, finish, leaves_prefix, is_hosted_python } => {
                CondaSpec { prefix, finish, leaves_prefix, is_hosted_python, ..blank }
            }
            _ => blank,
        }
    }

    fn conda_recipe<'s>(&self, spec: &'s CondaSpec, base_layer: Option<Layer>) -> CondaRecipe<'s> {
        CondaRecipe { spec, base: self.release(), base_layer }
    }
}

/// Builds the layer with uv, which a record has the packages of and nothing else.
fn build_uv(session: &Session, packages: &[Package], base: Option<&RecordedLayer>) -> Result<Layer> {
    let parameters = &RecipeParameters::Conda {
        prefix: pypi::uv_spec().prefix,
        finish: None,
        leaves_prefix: false,
        is_hosted_python: false,
    };
    let unknown = Digest([0; 32]);
    let mut layer = RecordedLayer {
        role: "installer".into(),
        key: String::new(),
        id: LayerId(unknown),
        inputs: unknown,
        request: Vec::new(),
        recipe: 0,
        packages: packages.into(),
        parameters: None,
    };
    layer.id = Rebuild { layer: &layer, parameters }.build(session, &[], base)?;
    Layer::recorded(session, &layer)
}

/// Whether each part of a path leads down.
fn leads_down(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
        && !path.contains(|letter: char| letter.is_control() || "\\?#".contains(letter))
}

/// Whether the package's fields are safe in the names of files on the host, and below a mirror's address.
fn is_plain(package: &Package) -> bool {
    let is_word = |word: &&String| leads_down(word) && !word.contains('/');
    [&package.name, &package.version, &package.build].iter().all(is_word)
        && leads_down(&percent_encoding::percent_decode_str(&package.file).decode_utf8_lossy())
}

/// The recipe replaces `{version}` in a prefix, which could turn a checked one into another.
fn is_prefix(prefix: &str) -> bool {
    prefix.strip_prefix('/').is_some_and(leads_down) && !prefix.contains('{')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(prefix: &str, name: &str, channel: &str, file: &str) -> bool {
        let digest = Digest::of("");
        let layer = RecordedLayer {
            role: "python".into(),
            key: String::new(),
            id: LayerId(digest),
            inputs: digest,
            request: Vec::new(),
            recipe: 2,
            packages: vec![Package::new(name, "1", "0", channel, file, 1, digest)],
            parameters: Some(RecipeParameters::Conda {
                prefix: prefix.into(),
                finish: None,
                leaves_prefix: false,
                is_hosted_python: false,
            }),
        };
        Rebuild::of(&layer).is_some()
    }

    #[test]
    fn a_record_cannot_lead_a_build_out_of_its_folders_or_to_its_own_channel() {
        let file = "noarch/a-1-0.conda";
        assert!(is_accepted("/opt/a", "a", "conda-forge", file));
        for prefix in ["", "/", "opt", "/opt/../../a", "/opt/.{version}./a"] {
            assert!(!is_accepted(prefix, "a", "conda-forge", file), "{prefix}");
        }
        for channel in ["stranger", "http://127.0.0.1:9/conda-forge", "conda-forge/../stranger"] {
            assert!(!is_accepted("/opt/a", "a", channel, file), "{channel}");
        }
        for file in ["../stranger/noarch/a-1-0.conda", "%2e%2e/stranger/a.conda", "/a.conda", ".\t./a.conda"]
        {
            assert!(!is_accepted("/opt/a", "a", "conda-forge", file), "{file}");
        }
        assert!(!is_accepted("/opt/a", "../a", "conda-forge", file));
    }
}
