//! `hendrikmuhs/ccache-action`.

use jiff::Timestamp;
use repro_core::{StepError, StepResult};
use repro_envs::CondaSpec;

use super::{cache, version};
use crate::{Action, ActionContext, CacheKey, CacheQuery, Post};

/// Sets up ccache. The arguments are the program, the cache's folder, its size, and whether to shadow the compilers.
/// All files in layers have the same mtime, so ccache must tell compilers apart by their content.
const CCACHE: &str = r#"
    sudo=$([ "$UID" = 0 ] || echo sudo)
    $sudo ln -sf "$1" /usr/bin/ccache
    $sudo mkdir -p /usr/lib/ccache
    for name in cc c++ $(compgen -c | grep -Ex '(gcc|g\+\+|clang|clang\+\+)(-[0-9]+)?'); do
        $sudo ln -sf "$1" "/usr/lib/ccache/$name"
        [ "$4" = false ] || ln -sf "$1" "/usr/local/bin/$name"
    done
    for setting in "cache_dir=$2" "max_size=$3" compression=true compiler_check=content; do
        "$1" --set-config "$setting"
    done
    "$1" --zero-stats > /dev/null"#;

const SCCACHE: &str = r#"
    ln -sf "$1" /usr/local/bin/sccache
    SCCACHE_IDLE_TIMEOUT=0 SCCACHE_DIR="$2" SCCACHE_CACHE_SIZE="$3" "$1" --start-server"#;

pub struct Ccache;

impl Action for Ccache {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "key",
            "restore-keys",
            "max-size",
            "variant",
            "verbose",
            "save",
            "restore",
            "append-timestamp",
            "create-symlink",
            "evict-old-files",
            "install",
            "update-package-index",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let variant = step.input_or("variant", "ccache").to_owned();
        let script = match variant.as_str() {
            "ccache" => CCACHE,
            "sccache" => SCCACHE,
            other => {
                return Err(StepError::failed(format!("`variant` must be ccache or sccache, not `{other}`")));
            }
        };
        let spec = CondaSpec::tool(&format!("/opt/hostedtoolcache/{variant}/{{version}}"), [&*variant]);
        let program = format!("{}/bin/{variant}", version::install(step, &variant, spec)?.0.path);
        let usual = || step.workspace().join(format!(".{variant}")).display().to_string();
        let folder = step.job.variable(&format!("{}_DIR", variant.to_uppercase())).unwrap_or_else(usual);

        let is_dated = step.flag("append-timestamp", true)?;
        let saves = step.flag("save", true)?;
        let end = if is_dated { "-" } else { "" };
        let mut query = CacheQuery {
            key: CacheKey::default().text(&format!("{variant}-")).then(step.key()).text(end),
            restore_keys: cache::restore_keys(step)
                .iter()
                .map(|key| format!("{variant}-{key}{end}"))
                .collect(),
            paths: folder.clone(),
        };
        // The post step fills this part in when it saves the cache.
        query.key = query.key.value("the time", "");
        let is_found = step.flag("restore", true)? && step.job.restore_cache(&query, false)?.is_some();
        step.set_output("test-cache-hit", &is_found.to_string())?;
        let links = step.flag("create-symlink", false)?.to_string();
        step.run(script, &[&program, &folder, step.input_or("max-size", "500M"), &links])?;

        let run = move |step: &mut ActionContext| {
            let verbose = step.input("verbose").parse().ok().filter(|_| variant == "ccache").unwrap_or(0);
            let options = ["--show-stats"].into_iter().chain(["--verbose"; 2].into_iter().take(verbose));
            step.run(r#""$@""#, &[program.as_str()].into_iter().chain(options).collect::<Vec<_>>())?;
            let age = match step.input("evict-old-files") {
                "job" => format!("{}s", Timestamp::now().duration_since(step.settings.started).as_secs() + 1),
                age => age.into(),
            };
            if variant == "ccache" && !age.is_empty() {
                step.run(r#""$1" --evict-older-than "$2""#, &[&program, &age])?;
            }
            if is_dated {
                query.key = query.key.with_last(&format!("{:.3}", Timestamp::now()));
            }
            if saves { step.job.save_cache(&query) } else { Ok(()) }
        };
        Ok(Some(Post { only_after_success: false, run: Box::new(run) }))
    }
}
