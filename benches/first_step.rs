//! From an empty store to the end of a cell's first step, with a server that has its layers. The peers pull the same
//! files as an image.

use crate::cold::{IMPORT, in_scratch, workflow};
use crate::image::Registry;
use crate::measure::{compare, once};
use crate::project;
use crate::server::Team;

/// An environment of about 1 GB.
const CONFIG: &str =
    "[[env]]\npython = '3.12'\nconda = ['numpy', 'scipy', 'pandas', 'scikit-learn', 'numba', 'pyarrow']\n";

pub fn run() {
    let project = project(&workflow("", &format!("python -c \"{IMPORT}\"")));
    let root = project.path();
    std::fs::write(root.join("repro.toml"), CONFIG).unwrap();
    let server = Team::start(root);
    once(&mut server.repro(root, "build --cell test --push"), 0, "Pushed");
    let registry = Registry::of(root);
    let mut ours = || {
        in_scratch(|store| {
            once(server.repro(root, "build --cell test --locked").env("REPRO_HOME", store), 0, "answer 42")
        })
    };
    compare(
        "An empty store to the first step, with a server",
        3,
        &mut [("skopeo and umoci", &mut || registry.pull_and_unpack()), ("`repro build`", &mut ours)],
    );
}
