//! A service as a TOML file.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kaon_runtime::state::{self, FileFault};
use kaon_schema::{MilliCpus, Named};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use super::{CheckFlags, Service};
use crate::{BadJob, Variable, Volume, values};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: String,
    instances: Option<Count>,
    command: Option<Command>,
    #[serde(default)]
    shell: bool,
    cpus: Option<Cpus>,
    mem: Option<Size>,
    #[serde(default)]
    resources: BTreeMap<String, Count>,
    pids: Option<Count>,
    #[serde(default)]
    on: Vec<Condition>,
    ports: Option<Count>,
    #[serde(default)]
    env: BTreeMap<String, Text>,
    cwd: Option<PathBuf>,
    image: Option<String>,
    #[serde(default, alias = "volume")]
    volumes: Vec<Mount>,
    #[serde(default, deserialize_with = "tables")]
    health: Vec<Health>,
    backoff: Option<Time>,
    max_backoff: Option<Time>,
    kill_grace: Option<Time>,
    #[serde(default)]
    stop_first: bool,
}

fn tables<'de, D: serde::Deserializer<'de>>(health: D) -> Result<Vec<Health>, D::Error> {
    struct Tables;
    impl<'de> serde::de::Visitor<'de> for Tables {
        type Value = Vec<Health>;

        fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            out.write_str("[[health]] tables, with two pairs of brackets")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut tables: A) -> Result<Vec<Health>, A::Error> {
            std::iter::from_fn(|| tables.next_element().transpose()).collect()
        }
    }
    health.deserialize_seq(Tables)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[health]] table, with two pairs of brackets")]
struct Health {
    http: Option<String>,
    #[serde(default)]
    tcp: bool,
    command: Option<String>,
    port: Option<Port>,
    interval: Option<Time>,
    timeout: Option<Time>,
    grace: Option<Time>,
    failures: Option<Count>,
}

impl Service {
    /// Reads and checks a TOML file. Relative paths in it are from its own directory.
    pub fn read(path: &Path) -> Result<Self, BadJob> {
        let service = state::read::<File>(path)?.into_service(path.parent().unwrap_or(path));
        Ok(service.map_err(|why| FileFault::Invalid(why.to_string()).at(path))?)
    }
}

impl File {
    fn into_service(self, dir: &Path) -> Result<Service, Box<dyn std::error::Error>> {
        let words = match self.command {
            None if self.image.is_none() => {
                return Err("it has neither a `command` nor an `image`; add one".into());
            }
            None => Vec::new(),
            Some(Command::Words(words)) => words.into_iter().map(|word| word.0).collect(),
            Some(Command::Script(script)) if self.shell => vec![script],
            Some(Command::Script(_)) => {
                return Err("`command` is one string; make it a list of words, or add `shell = true`".into());
            }
        };
        let (mut service, time) = (Service::new(self.name, words), |time: Option<Time>| time.map(|it| it.0));
        service.needs.milli_cpus = self.cpus.map_or(service.needs.milli_cpus, |it| it.0);
        service.needs.mem_bytes = self.mem.map_or(0, |it| it.0);
        let named =
            self.resources.iter().map(|(name, count)| Named::parse_need(&format!("{name}={}", count.0)));
        let named = named.collect::<Result<Vec<_>, _>>().and_then(Named::new);
        service.needs.named = named.map_err(|cure| format!("`resources` is wrong: {cure}"))?;
        for Health { http, tcp, command, port, interval, timeout, grace, failures } in self.health {
            if http.is_none() && !tcp && command.is_none() {
                return Err("a [[health]] table has no check; add `http`, `tcp = true` or `command`".into());
            }
            let (port, failures) = (port.map(|it| it.0), failures.map(|it| it.0));
            let [interval, timeout, grace] = [interval, timeout, grace].map(time);
            let flags = CheckFlags { http, tcp, command, port, interval, timeout, grace, failures };
            service.checks.extend(flags.into_checks()?);
        }
        let variable =
            |(name, value): (String, Text)| Variable { name: name.into(), value: Some(value.0.into()) };
        let service = Service {
            instances: self.instances.map(|it| it.0),
            shell: self.shell,
            env: self.env.into_iter().map(variable).collect(),
            cwd: self.cwd,
            image: self.image,
            volumes: self.volumes.into_iter().map(|it| it.0).collect(),
            ports: self.ports.map_or(0, |it| it.0),
            pids: self.pids.map(|it| it.0),
            on: self.on.into_iter().map(|it| it.0).collect(),
            backoff: time(self.backoff).unwrap_or(service.backoff),
            max_backoff: time(self.max_backoff).unwrap_or(service.max_backoff),
            kill_grace: time(self.kill_grace).unwrap_or(service.kill_grace),
            stop_first: self.stop_first,
            ..service
        };
        let service = service.anchored(dir)?;
        service.to_apply()?;
        Ok(service)
    }
}

/// Declares values that are read as their flags are, with or without quotes. A bad one is an error of its line.
macro_rules! scalars {
    ($($name:ident($inner:ty) = $read:expr, $takes_fractions:literal;)*) => {$(
        struct $name($inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                value.deserialize_any(Scalar { read: $read, takes_fractions: $takes_fractions }).map(Self)
            }
        }
    )*};
}

scalars! {
    Condition(crate::Constraint) = |text| text.parse(), false;
    Count(u32) = values::count, true;
    Port(u16) = values::port, true;
    Cpus(MilliCpus) = |text| text.parse(), true;
    Size(u64) = values::size, true;
    Time(Duration) = values::duration, true;
    Mount(Volume) = |text| values::volume(text.into()), true;
    // 3.10 would become 3.1.
    Text(String) = Ok, false;
}

struct Scalar<T> {
    read: fn(String) -> Result<T, &'static str>,
    takes_fractions: bool,
}

impl<T> Scalar<T> {
    fn take<E: de::Error>(self, value: impl Display) -> Result<T, E> {
        let text = value.to_string();
        (self.read)(text.clone()).map_err(|cure| E::custom(format!("it can't be {text:?}: {cure}")))
    }
}

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.take(text)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.take(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        if self.takes_fractions { self.take(number) } else { Err(E::custom("put this number in quotes")) }
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<T, E> {
        self.take(truth)
    }
}

enum Command {
    Words(Vec<Text>),
    Script(String),
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Command;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a list of words, or a script")
            }

            fn visit_str<E: de::Error>(self, script: &str) -> Result<Command, E> {
                Ok(Command::Script(script.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Command, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(words)).map(Command::Words)
            }
        }

        value.deserialize_any(Either)
    }
}
