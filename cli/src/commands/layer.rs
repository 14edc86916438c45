//! `repro layer`

use repro_cache::Store;
use repro_core::{Error, Result};
use repro_envs::Listing;
use repro_model::LayerId;

use crate::args::{Global, Layer};
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::settings;
use crate::ui::Out;

pub fn run(global: &Global, command: &Layer) -> Exit {
    let store = settings::store()?;
    match command {
        Layer::Files { layer } if global.json => Out::Stdout.json(&listing(&store, layer)?),
        Layer::Files { layer } => Out::Stdout.raw(listing(&store, layer)?.to_string().as_bytes()),
        Layer::Diff { before, after } => {
            let differences = listing(&store, before)?.differences(&listing(&store, after)?);
            if global.json {
                Out::Stdout.json(&differences);
            } else {
                for difference in &differences {
                    Out::Stdout.line(difference);
                }
            }
            return Ok(if differences.is_empty() { SUCCESS } else { FAILED });
        }
    }
    Ok(SUCCESS)
}

fn listing(store: &Store, name: &str) -> Result<Listing> {
    if let Ok(digest) = name.parse() {
        return Ok(Listing::of(store, LayerId(digest))?);
    }
    let text = fs_err::read_to_string(name)
        .map_err(|error| Error::input(format!("`{name}` is no digest, and {error}")))?;
    Listing::parse(&text)
        .map_err(|line| Error::input(format!("{name}:{line}: this is not from `repro layer files`")))
}
