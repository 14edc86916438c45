//! `lukka/get-cmake`.

use repro_core::{StepResult, TEMP};
use repro_envs::CondaSpec;

use super::version;
use crate::{Action, ActionContext, Post};

pub struct GetCmake;

impl Action for GetCmake {
    fn inputs(&self) -> &'static [&'static str] {
        // The last two inputs make no difference, because the store keeps the layer anyway.
        &["cmakeversion", "ninjaversion", "usecloudcache", "uselocalcache"]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let packages = ["cmake", "ninja"].map(|name| {
            version::spec(name, &step.input(&format!("{name}version")).replace("latestrc", "latest"))
        });
        let (prefix, version) = version::install(
            step,
            "cmake",
            CondaSpec::requested("/opt/hostedtoolcache/cmake/{version}", packages),
        )?;
        // The programs of the libraries that CMake needs stay off PATH.
        let folder = format!("{TEMP}/cmake-{version}");
        step.run(
            r#"mkdir -p "$2"; ln -sf "$1"/bin/{cmake,ctest,cpack,ninja} "$2""#,
            &[&prefix.path, &folder],
        )?;
        step.add_path(&folder)?;
        step.set_output("cmake-path", &format!("{folder}/cmake"))?;
        step.set_output("ninja-path", &format!("{folder}/ninja"))?;
        Ok(None)
    }
}
