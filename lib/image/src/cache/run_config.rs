//! How an image's process starts.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::ImageFault;
use crate::config::ProcessConfig;
use crate::error::quoted;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The kernel's NGROUPS_MAX.
const MAX_GROUPS: usize = 65536;

/// What an image says of its process, with names resolved and defaults filled in. No text has a NUL byte.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunConfig {
    /// Comes before the command, whether that is the image's or the user's.
    pub entrypoint: Vec<String>,
    /// What runs if the user gives no command.
    pub command: Vec<String>,
    /// Each is `NAME=value`. `PATH` and `HOME` are among them.
    pub env: Vec<String>,
    /// An absolute path, which exists in the root.
    pub directory: String,
    /// Whether the image names that itself. An older record lacks this, and then only `directory` can tell.
    #[serde(default)]
    pub has_directory: bool,
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups. As with Docker, the primary group is the first, so that a setgid program
    /// can't shed it.
    pub groups: Vec<u32>,
    /// What asks it to end, by name or number. Empty if the image names none.
    #[serde(default)]
    pub stop_signal: String,
}

impl RunConfig {
    /// `passwd` and `group` are the text of the image's own files.
    pub(super) fn resolve(
        process: ProcessConfig,
        passwd: &str,
        group: &str,
    ) -> Result<RunConfig, ImageFault> {
        let directory = process.directory();
        let has_directory = process.working_dir.as_ref().is_some_and(|it| !it.is_empty());
        let spec = process.user.unwrap_or_default();
        let (user, wanted_group) = spec.split_once(':').unwrap_or((&spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let (uid, account) = find(passwd, user, "user", "/etc/passwd")?;
        let field = |place: usize| account.get(place).copied().filter(|field| !field.is_empty());
        let gid = match wanted_group {
            "" => field(3).and_then(id).unwrap_or(0),
            wanted => find(group, wanted, "group", "/etc/group")?.0,
        };
        let mut groups = Vec::new();
        if let (Some(name), "") = (field(0), wanted_group) {
            let is_member =
                |row: &Vec<&str>| row.get(3).is_some_and(|all| all.split(',').any(|one| one == name));
            groups.extend(
                rows(group).filter(is_member).filter_map(|row| id(row.get(2)?)).filter(|id| *id != gid),
            );
        }
        groups.sort_unstable();
        groups.dedup();
        groups.insert(0, gid);
        groups.truncate(MAX_GROUPS);

        let mut env = process.env.unwrap_or_default();
        // The last value of a name counts, as with Docker, whereas `getenv` would find the first.
        let mut seen = HashSet::new();
        env.reverse();
        env.retain(|variable| {
            variable.split_once('=').is_some_and(|(name, _)| !name.is_empty() && seen.insert(name.to_owned()))
        });
        env.reverse();
        for (start, value) in [("PATH=", DEFAULT_PATH), ("HOME=", field(5).unwrap_or("/"))] {
            if !env.iter().any(|variable| variable.starts_with(start)) {
                env.push(format!("{start}{value}"));
            }
        }
        // `ENTRYPOINT [""]` is how an image drops its base's entrypoint.
        let entrypoint = process.entrypoint.filter(|words| *words != [""]).unwrap_or_default();
        Ok(RunConfig {
            entrypoint,
            command: process.cmd.unwrap_or_default(),
            env,
            directory,
            has_directory,
            uid,
            gid,
            groups,
            stop_signal: process.stop_signal.unwrap_or_default().replace('\0', ""),
        })
    }
}

/// The id that `wanted` means, and its row. A number needs no row.
fn find<'a>(
    table: &'a str,
    wanted: &str,
    kind: &'static str,
    file: &'static str,
) -> Result<(u32, Vec<&'a str>), ImageFault> {
    let number = id(wanted);
    let mut rows = rows(table).filter_map(|row| Some((id(row.get(2)?)?, row)));
    rows.find(|(id, row)| number.map_or(row[0] == wanted, |number| number == *id))
        .or(number.map(|number| (number, Vec::new())))
        .ok_or_else(|| ImageFault::NoSuchAccount { kind, name: quoted(wanted), file })
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines = table.lines().map(str::trim).filter(|line| !line.starts_with('#') && !line.contains('\0'));
    lines.map(|line| line.split(':').collect())
}

/// To setresuid, the highest id means "stay root".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PASSWD: &str = "# users\nroot:x:0:0::/root:/bin/sh\nbroken\nann:x:1000:100::/home/ann:/bin/sh\r\n";
    const GROUP: &str = "root:x:0:\nusers:x:100:ann\nvideo:x:44:bob,ann\nannex:x:45:anna\n";

    fn resolve(user: &str) -> Result<RunConfig, ImageFault> {
        RunConfig::resolve(
            ProcessConfig { user: Some(user.into()), ..ProcessConfig::default() },
            PASSWD,
            GROUP,
        )
    }

    #[test]
    fn a_user_is_resolved_as_docker_does() {
        for (user, uid, groups, home) in [
            ("", 0, &[0][..], "/root"),
            ("ann", 1000, &[100, 44], "/home/ann"),
            ("1000", 1000, &[100, 44], "/home/ann"),
            ("ann:video", 1000, &[44], "/home/ann"),
            ("ann:7", 1000, &[7], "/home/ann"),
            ("5", 5, &[0], "/"),
            (":video", 0, &[44], "/root"),
        ] {
            let config = resolve(user).unwrap();
            assert_eq!((config.uid, config.gid, &config.groups[..]), (uid, groups[0], groups), "{user}");
            assert_eq!(config.env[1], format!("HOME={home}"));
        }
    }

    proptest! {
        #[test]
        fn any_account_files_give_a_process_that_can_start(
            user in "[a01:]{0,4}",
            passwd in "[a01:::\n\0é]{0,40}",
            group in "[a01:::,\n\0]{0,40}",
        ) {
            let process = ProcessConfig { user: Some(user), ..ProcessConfig::default() };
            if let Ok(config) = RunConfig::resolve(process, &passwd, &group) {
                prop_assert_eq!(config.groups[0], config.gid);
                prop_assert!(!config.env.concat().contains('\0'));
            }
        }
    }

    #[test]
    fn an_unknown_user_never_becomes_root() {
        for user in ["bob", "broken", "ann:staff", "-1", "4294967295", "4294967296"] {
            assert!(matches!(resolve(user), Err(ImageFault::NoSuchAccount { .. })), "{user}");
        }
    }

    #[test]
    fn a_variable_that_is_set_twice_has_its_last_value() {
        let env = ["PATH=/base", "HOME=/h", "=x", "bare", "PATH=/own"].map(String::from).into();
        let config =
            RunConfig::resolve(ProcessConfig { env: Some(env), ..ProcessConfig::default() }, "", "").unwrap();
        assert_eq!(config.env, ["HOME=/h", "PATH=/own"]);
    }
}
