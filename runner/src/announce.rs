//! Says before the first step what will not be as on GitHub.

use indexmap::IndexSet;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use repro_builtins::{Served, needs_docker};
use repro_containers::ImageSource;
use repro_core::{Event, Host, Result};
use repro_plan::{JobSpec, PinMode};
use repro_workflow::Diagnostic;

/// `stand_ins` are the `[images]` of `repro.toml`.
pub fn announce_gaps(host: &Host, spec: &JobSpec, stand_ins: &[(String, ImageSource)]) -> Result<()> {
    announce_container(host, spec, stand_ins)?;
    for warning in spec.refused_by_github()? {
        host.report(Event::Diagnostic(&spec.file, &warning));
    }
    if !host.network.uses_host_network {
        announce_pins(host, &spec.pins);
    } else if host.pins.policy.as_of.is_some() {
        let cause = "on the host's network, nothing hides later releases from steps";
        return Err(repro_envs::Error::Undated(cause.into()).into());
    } else {
        host.note("on the host's network, steps are not pinned, and the run cannot be replayed");
    }
    for step in spec.steps().iter().filter(|step| spec.why_skipped(step).is_none()) {
        if let Some(Served::NeedsDocker) = spec.served(step) {
            let gap = needs_docker(step);
            let name = shlex::try_quote(step.id.as_ref().unwrap_or(&step.written_name)).unwrap_or_default();
            let hint = format!("the step fails if it is reached: leave it out with --skip {name}");
            host.report(Event::Diagnostic(
                &spec.file,
                &Diagnostic::warning(gap.span, gap.message).hint(hint),
            ));
        }
    }
    announce_empty_secrets(host, spec)
}

fn announce_container(host: &Host, spec: &JobSpec, stand_ins: &[(String, ImageSource)]) -> Result<()> {
    if let Some((container, written)) = spec.container.as_ref().zip(spec.body()?.container.as_ref()) {
        if let Some(source) = ImageSource::stand_in(stand_ins, &container.image) {
            host.note(&format!("{source} stands in for {}, as repro.toml says", container.image));
        }
        for option in &container.ignored {
            let span =
                written.get(if option == "ports" { "ports" } else { "options" }).unwrap_or(written).span;
            let warning = Diagnostic::warning(span, format!("`{option}` is not supported, and is ignored"));
            host.report(Event::Diagnostic(&spec.file, &spec.masker()?.mask_diagnostic(warning)));
        }
    }
    for service in &spec.services {
        for option in &service.ignored {
            host.warn(&spec.masker()?.mask(&format!(
                "`{option}` of the service `{}` is not supported, and is ignored",
                service.id
            )));
        }
    }
    Ok(())
}

/// Says whether steps get the newest releases, or how old their pins are.
fn announce_pins(host: &Host, mode: &PinMode) {
    match mode {
        PinMode::Newest(why) => {
            host.note(&format!("steps install the newest releases, and no pins, because {why}"))
        }
        PinMode::Following(pins) if !pins.versions().is_empty() => {
            let today = Timestamp::now().to_zoned_datetime(TimeZone::UTC).date();
            let age = match pins.resolved.map(|day| (day, today.duration_since(day).as_hours() / 24)) {
                Some((_, ..=0)) => "from today".into(),
                Some((day, 1)) => format!("1 day old, from {day}"),
                Some((day, days)) => format!("{days} days old, from {day}"),
                None => "of unknown age".into(),
            };
            host.note(&format!(
                "the pins of what steps install are {age}: `repro lock --update` takes the newest"
            ));
        }
        PinMode::Following(_) | PinMode::Fixed(_) | PinMode::Off => {}
    }
}

fn announce_empty_secrets(host: &Host, spec: &JobSpec) -> Result<()> {
    let in_workflow = spec.workflow().env.iter().flat_map(|env| env.properties_of("secrets"));
    let named = in_workflow.chain(spec.body()?.secrets.iter().cloned()).map(|name| name.value.to_uppercase());
    // A secret that the user gave may be empty because a caller does not pass it on, as on GitHub.
    let is_missing = |name: &String| {
        spec.secrets().get(name).is_none_or(str::is_empty) && spec.given_secrets.get(name).is_none()
    };
    for name in named.filter(is_missing).collect::<IndexSet<_>>() {
        host.warn(&format!("the secret {name} is empty: pass --secret {name} to set it"));
    }
    Ok(())
}
