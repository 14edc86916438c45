//! `actions/setup-java`. Every distribution of OpenJDK is served by conda-forge's.

use repro_core::{HOME, StepError, StepResult};
use repro_envs::{CondaSpec, JAVA_ARCHITECTURE, conda_script};
use repro_workflow::Arch;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

/// These have another virtual machine, or more programs.
const NOT_OPENJDK: [&str; 5] = ["adopt-openj9", "graalvm", "graalvm-community", "jdkfile", "semeru"];

pub struct SetupJava;

impl Action for SetupJava {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "java-version",
            "java-version-file",
            "distribution",
            "java-package",
            "architecture",
            "set-default",
            "cache",
            "cache-dependency-path",
            "cache-path",
            "cache-read-only",
            "mvn-toolchain-id",
            "mvn-toolchain-vendor",
            "cache-jdk",
            "check-latest",
            "force-download",
            "problem-matcher",
            "show-download-progress",
            "token",
            "verify-signature",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["jdk-file", "jdkfile", "mvn-repositories"]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("architecture", &[Arch::HOST.name(), "x86_64", "aarch64"])?;
        step.refuse_unless("java-package", &["jdk", "jre"])?;
        let distribution = match step.input("distribution") {
            "" if step.is_before((2, 0)) => "zulu",
            "" => return Err(StepError::failed("the input `distribution` is required")),
            other if NOT_OPENJDK.contains(&other) => {
                return Err(step.unsupported(&format!("`{other}` is not OpenJDK, and only that is on offer")));
            }
            given => given,
        };
        let wanted = match (step.input("java-version"), step.input("java-version-file")) {
            ("", "") => return Err(StepError::failed("give `java-version` or `java-version-file`")),
            ("", file) => in_file(&step.read(file)?)
                .ok_or_else(|| StepError::failed(format!("{file} names no version of Java")))?,
            (given, _) => given.into(),
        };
        for range in version::lines(&wanted) {
            install(step, distribution, range)?;
        }
        step.set_output("distribution", distribution)?;
        let Some(cache) = tool_cache(step)? else { return Ok(None) };
        let save = cache.restore(step)?;
        Ok((!step.flag("cache-read-only", false)?).then_some(save))
    }
}

fn install(step: &mut ActionContext, distribution: &str, wanted: &str) -> StepResult {
    if wanted.contains("-ea") {
        return Err(
            step.unsupported(&format!("`{wanted}` is no release of Java, and only releases are on offer"))
        );
    }
    // `1.8` is the old name of 8, and what follows a `+` counts the vendor's builds.
    let range = wanted.strip_prefix("1.").unwrap_or(wanted).split('+').next().unwrap_or_default();
    let folder = format!("/opt/hostedtoolcache/Java/{{version}}/{}", Arch::HOST.name().to_lowercase());
    let spec = CondaSpec::requested(&folder, [version::spec("openjdk", range)]);
    let (prefix, version) =
        version::install(step, "java", CondaSpec { finish: Some(conda_script("plain_java")), ..spec })?;
    let major = version.split('.').next().unwrap_or_default();
    let home = if major == "8" { prefix.path } else { format!("{}/lib/jvm", prefix.path) };
    step.set_env(&format!("JAVA_HOME_{major}_{JAVA_ARCHITECTURE}"), &home)?;
    if step.flag("set-default", true)? {
        step.set_env("JAVA_HOME", &home)?;
        step.add_path(&format!("{home}/bin"))?;
    }
    step.set_output("version", &version)?;
    step.set_output("path", &home)?;
    add_maven_toolchain(step, distribution, wanted, &home)
}

/// Lists the JDK where Maven's and Gradle's toolchains look.
fn add_maven_toolchain(step: &ActionContext, distribution: &str, version: &str, home: &str) -> StepResult {
    let path = format!("{HOME}/.m2/toolchains.xml");
    let vendor = step.input_or("mvn-toolchain-vendor", distribution);
    let id = step.non_empty("mvn-toolchain-id").map_or(format!("{vendor}_{version}"), String::from);
    let [version, vendor, id] =
        [version, vendor, &id].map(|text| text.replace('&', "&amp;").replace('<', "&lt;"));
    let entry = format!(
        "<toolchain><type>jdk</type><provides><version>{version}</version><vendor>{vendor}</vendor><id>{id}</id>\
         </provides><configuration><jdkHome>{home}</jdkHome></configuration></toolchain>\n</toolchains>"
    );
    let earlier = step.read_if_there(&path)?.unwrap_or("<toolchains>\n</toolchains>\n".into());
    Ok(step.files().write(path.as_ref(), earlier.replace("</toolchains>", &entry).as_bytes())?)
}

/// Reads `.java-version`, `.tool-versions` or `.sdkmanrc`. A vendor's name may stand before or after the number.
fn in_file(text: &str) -> Option<String> {
    let named =
        version::lines(text).find_map(|line| line.strip_prefix("java ").or(line.strip_prefix("java=")));
    let mut words = named.or(version::lines(text).next())?.trim().split('-');
    words.find(|word| word.starts_with(char::is_numeric)).map(String::from)
}

fn tool_cache(step: &ActionContext) -> StepResult<Option<ToolCache>> {
    let manager = step.input("cache");
    let (paths, files) = match manager {
        "" => return Ok(None),
        "maven" => ("~/.m2/repository", "**/pom.xml"),
        "gradle" => (
            "~/.gradle/caches\n~/.gradle/wrapper",
            "**/*.gradle*\n**/gradle-wrapper.properties\ngradle/*.versions.toml",
        ),
        "sbt" => ("~/.ivy2/cache\n~/.sbt\n~/.cache/coursier", "**/*.sbt\n**/project/build.properties"),
        other => {
            return Err(StepError::failed(format!("`cache` must be maven, gradle or sbt, not `{other}`")));
        }
    };
    Ok(Some(ToolCache {
        prefix: cache::key_for(step, &format!("setup-java-{manager}")),
        falls_back: false,
        hash: cache::dependency_hash(step, &[files])?,
        paths: step.input_or("cache-path", paths).into(),
    }))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_kind_of_file_gives_its_version() {
        for (text, version) in [
            ("17\r\n", Some("17")),
            ("nodejs 22\njava temurin-21.0.2+13\n", Some("21.0.2+13")),
            ("# sdkman\njava=11.0.22-tem\n", Some("11.0.22")),
            ("latest\n", None),
        ] {
            assert_eq!(super::in_file(text).as_deref(), version);
        }
    }
}
