//! One of a job's `services`, as the request with which GitHub's runner would have Docker create it.

use std::collections::HashMap;

use bollard_stubs::models::{
    ContainerCreateBody, DeviceRequest, HealthConfig, HostConfig, Mount, PortBinding, RestartPolicy,
};
use jiff::SignedDuration;
use repro_envs::dockerfile::check_platform;
use repro_envs::image::ImageName;
use repro_workflow::Value;

use crate::job_container::{HARMLESS, env_of, login_of, parse_size, split_options};
use crate::{JobContainer, Login, Volume, pairs, parse_name};

#[derive(Clone)]
pub struct Service {
    /// Its key in `services`, which is also its host name.
    pub id: String,
    pub image: ImageName,
    pub login: Option<Login>,
    /// The container's name, if an option gives one.
    pub name: Option<String>,
    /// Its further host names.
    pub aliases: Vec<String>,
    pub config: ContainerCreateBody,
    pub host_config: HostConfig,
    /// The options that have no effect.
    pub ignored: Vec<String>,
    /// The options that repro cannot honour, and that therefore keep the job from running.
    pub unsupported: Vec<String>,
}

impl Service {
    /// Reads an evaluated service. One with an empty image is left out, as on GitHub.
    pub fn read(id: &str, value: &Value) -> Result<Option<Self>, String> {
        let Some(image) = JobContainer::image_of(value) else { return Ok(None) };
        let image = parse_name(&image).map_err(|fault| fault.to_string())?;
        let mut service = Self {
            id: id.into(),
            login: login_of(value),
            name: None,
            aliases: Vec::new(),
            config: ContainerCreateBody { image: Some(image.to_string()), ..Default::default() },
            host_config: HostConfig::default(),
            ignored: Vec::new(),
            unsupported: Vec::new(),
            image,
        };
        let texts =
            |key| value.get(key).leaves().into_iter().map(Value::text).filter(|text| !text.is_empty());
        // This is the order of the runner's command line, in which a later variable wins.
        texts("ports").try_for_each(|text| service.publish(&text))?;
        for (name, value) in split_options(words_of(&value.get("options").text())) {
            service.take_option(name, value)?;
        }
        let mut env = env_of(value);
        env.push(("GITHUB_ACTIONS".into(), "true".into()));
        if env.iter().all(|(name, _)| name != "CI") {
            env.push(("CI".into(), "true".into()));
        }
        service
            .config
            .env
            .get_or_insert_default()
            .extend(env.iter().map(|(name, value)| format!("{name}={value}")));
        texts("volumes").try_for_each(|text| service.mount(&text))?;
        if let Some(program) = texts("entrypoint").next() {
            service.config.entrypoint = Some(vec![program.into()]);
        }
        service.config.cmd = texts("command").next().map(|text| words_of(&text));
        Ok(Some(service))
    }

    /// Whether these `options` would keep a job from running.
    pub fn has_unsupported(options: &str) -> bool {
        let value = serde_json::json!({"image": "any", "options": options}).into();
        Self::read("", &value)
            .is_ok_and(|service| service.is_some_and(|service| !service.unsupported.is_empty()))
    }

    pub fn wants_gpus(&self) -> bool {
        self.host_config.device_requests.is_some()
    }

    fn health(&mut self) -> &mut HealthConfig {
        self.config.healthcheck.get_or_insert_default()
    }

    fn take_option(&mut self, name: String, value: Option<String>) -> Result<(), String> {
        let value = value.ok_or(format!("the option `{name}` needs a value"));
        let Self { config, host_config: host, .. } = self;
        match name.as_str() {
            "--add-host" => host.extra_hosts.get_or_insert_default().push(value?),
            "--cap-drop" => host.cap_drop.get_or_insert_default().push(value?),
            "--entrypoint" => config.entrypoint = Some(vec![value?]),
            // A name alone would take the value from the host, which a job never sees.
            "--env" | "-e" => config.env.get_or_insert_default().push(value?),
            "--expose" => config.exposed_ports.get_or_insert_default().push(value?),
            "--gpus" => host.device_requests = Some(vec![DeviceRequest::default()]),
            "--health-cmd" => self.health().test = Some(vec!["CMD-SHELL".into(), value?]),
            "--health-interval" => self.health().interval = nanoseconds(&value?)?,
            "--health-retries" => {
                self.health().retries = Some(value?.parse().map_err(|_| format!("`{name}` needs a number"))?)
            }
            "--health-start-interval" => self.health().start_interval = nanoseconds(&value?)?,
            "--health-start-period" => self.health().start_period = nanoseconds(&value?)?,
            "--health-timeout" => self.health().timeout = nanoseconds(&value?)?,
            "--no-healthcheck" => self.health().test = Some(vec!["NONE".into()]),
            "--hostname" | "-h" => config.hostname = Some(value?),
            "--interactive" | "-i" => config.open_stdin = Some(true),
            "--tty" | "-t" => config.tty = Some(true),
            "-it" | "-ti" => (config.open_stdin, config.tty) = (Some(true), Some(true)),
            "--label" | "-l" => config.labels.get_or_insert_default().extend([split(&value?, '=')]),
            "--mount" => host.mounts.get_or_insert_default().push(mount_of(&value?)?),
            "--name" => self.name = Some(value?),
            "--network-alias" => self.aliases.push(value?),
            "--platform" => check_platform(&value?)?,
            "--publish" | "-p" => self.publish(&value?)?,
            "--publish-all" | "-P" => host.publish_all_ports = Some(true),
            "--read-only" => host.readonly_rootfs = Some(true),
            "--restart" => {
                let (policy, count) = split(&value?, ':');
                host.restart_policy = Some(RestartPolicy {
                    name: Some(policy.parse()?),
                    maximum_retry_count: count.parse().ok(),
                });
            }
            "--shm-size" => host.shm_size = Some(parse_size(&value?)?.cast_signed()),
            "--tmpfs" => host.tmpfs.get_or_insert_default().extend([split(&value?, ':')]),
            "--user" | "-u" => config.user = Some(value?),
            "--volume" | "-v" => self.mount(&value?)?,
            "--workdir" | "-w" => config.working_dir = Some(value?),
            // These concern only how the container is stopped or logged.
            "--init" | "--log-driver" | "--log-opt" | "--pull" | "--rm" | "--stop-signal"
            | "--stop-timeout" => {}
            _ if HARMLESS.contains(&&*name) => self.ignored.push(name),
            _ if name.starts_with('-') => self.unsupported.push(name),
            _ => {
                return Err(format!(
                    "`{name}` is no option. On GitHub, only double quotes keep words together"
                ));
            }
        }
        Ok(())
    }

    fn mount(&mut self, text: &str) -> Result<(), String> {
        let all = match Volume::parse(text)?.source {
            Some(_) => &mut self.host_config.binds,
            None => &mut self.config.volumes,
        };
        all.get_or_insert_default().push(text.into());
        Ok(())
    }

    /// Reads `[[ADDRESS:]HOST:]CONTAINER[/PROTOCOL]`, where the ports may be ranges.
    fn publish(&mut self, text: &str) -> Result<(), String> {
        let invalid = || format!("`{text}` is no port such as 5432 or 8080:80");
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let mut parts = ports.rsplitn(3, ':');
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
        };
        let inner = parts
            .next()
            .and_then(range)
            .filter(|_| ["tcp", "udp"].contains(&protocol))
            .ok_or_else(invalid)?;
        let outer = parts.next().filter(|part| !part.is_empty());
        let outer =
            outer.map(|part| range(part).filter(|outer| outer.len() == inner.len()).ok_or_else(invalid));
        let mut outer = outer.transpose()?.into_iter().flatten();
        let host_ip = parts.next().map(|address| address.trim_matches(['[', ']']).to_owned());
        for port in inner {
            let binding = PortBinding {
                host_ip: host_ip.clone(),
                host_port: outer.next().map(|port| port.to_string()),
            };
            let all = self.host_config.port_bindings.get_or_insert_default();
            all.entry(format!("{port}/{protocol}")).or_default().get_or_insert_default().push(binding);
        }
        Ok(())
    }
}

fn split(text: &str, mark: char) -> (String, String) {
    let (first, second) = text.split_once(mark).unwrap_or((text, ""));
    (first.into(), second.into())
}

fn nanoseconds(text: &str) -> Result<Option<i64>, String> {
    let duration = text.parse::<SignedDuration>().ok().or((text == "0").then_some(SignedDuration::ZERO));
    let count = duration.and_then(|duration| duration.as_nanos().try_into().ok());
    count.map(Some).ok_or(format!("`{text}` is no duration such as 10s"))
}

fn mount_of(text: &str) -> Result<Mount, String> {
    let fields: HashMap<String, String> = pairs(text);
    let field = |names: &[&str]| names.iter().find_map(|name| fields.get(*name)).cloned();
    Ok(Mount {
        typ: Some(
            field(&["type"])
                .as_deref()
                .unwrap_or("volume")
                .parse()
                .map_err(|()| format!("the mount `{text}` has an unknown type"))?,
        ),
        source: field(&["source", "src"]),
        target: field(&["target", "dst", "destination"]),
        read_only: field(&["readonly", "ro"]).map(|flag| flag != "false"),
        ..Mount::default()
    })
}

/// Splits a command line as .NET does for GitHub's runner. Only double quotes group, and a backslash escapes only those.
fn words_of(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut is_quoted = false;
    let mut letters = line.trim().chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            ' ' | '\t' if !is_quoted => words.extend(word.take()),
            '\\' => {
                let count = 1 + std::iter::from_fn(|| letters.next_if_eq(&'\\')).count();
                let escapes = letters.peek() == Some(&'"');
                let word = word.get_or_insert_default();
                word.push_str(&"\\".repeat(if escapes { count / 2 } else { count }));
                word.extend(letters.next_if(|_| escapes && count % 2 == 1));
            }
            '"' => {
                let doubled = letters.next_if(|next| is_quoted && *next == '"');
                word.get_or_insert_default().extend(doubled);
                is_quoted ^= doubled.is_none();
            }
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(mut service: serde_json::Value) -> Result<Service, String> {
        service["image"] = "db".into();
        Service::read("db", &service.into()).map(Option::unwrap)
    }

    #[test]
    fn ports_are_fixed_or_left_to_be_assigned() {
        let service = read(json!({"ports": [5432, "8080:80", "127.0.0.1::53/udp", "7-8:17-18"]})).unwrap();
        let expected = json!({
            "5432/tcp": [{}], "80/tcp": [{"HostPort": "8080"}], "53/udp": [{"HostIp": "127.0.0.1"}],
            "17/tcp": [{"HostPort": "7"}], "18/tcp": [{"HostPort": "8"}],
        });
        assert_eq!(json!(service.host_config.port_bindings), expected);
        for port in ["http", "70000", "1-2:3", "1/sctp", "9-1"] {
            assert!(read(json!({"ports": [port]})).err().unwrap().contains("is no port"), "{port}");
        }
    }

    #[test]
    fn options_are_honoured_ignored_or_refused() {
        let options = r#"--health-cmd="test \"a b\"" --health-interval 1m30s --health-retries 5 --cpus 1 --dns x -e A=1"#;
        let service =
            read(json!({"options": options, "env": {"A": 2}, "command": r#"--save "" x\y"#})).unwrap();
        let health =
            json!({"Test": ["CMD-SHELL", "test \"a b\""], "Interval": 90_000_000_000_i64, "Retries": 5});
        assert_eq!(json!(service.config.healthcheck), health);
        assert_eq!(service.config.env.unwrap(), ["A=1", "A=2", "GITHUB_ACTIONS=true", "CI=true"]);
        assert_eq!(service.config.cmd.unwrap(), ["--save", "", r"x\y"]);
        assert_eq!([service.ignored, service.unsupported], [["--cpus"], ["--dns"]]);
    }

    #[test]
    fn single_quotes_group_nothing() {
        let fault = read(json!({"options": "--health-cmd 'redis-cli ping'"})).err().unwrap();
        assert!(fault.starts_with("`ping'` is no option"), "{fault}");
    }
}
