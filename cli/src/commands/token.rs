//! `kaon token`: creates, updates, lists and revokes users' tokens.

use std::time::Duration;

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::users::{Amount, Changes, Quota, Role, UserInfo, Users, parse_quota};
use kaon_client::{Stream, json};

use crate::cluster::connect::{ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::Sink;

#[derive(Bpaf)]
pub enum TokenCommand {
    /// Create a token, and print an access file that contains it
    #[bpaf(
        command,
        footer("Examples:\n (umask 077; kaon token create ada --role user --unix-user ada > ada.toml)")
    )]
    Create {
        /// viewer can list things, user can also run their own work, agent can only join as an agent, and admin can do everything
        #[bpaf(long, argument("ROLE"))]
        role: Role,
        #[bpaf(external(token_settings))]
        settings: TokenSettings,
        #[bpaf(external(token_target))]
        target: TokenTarget,
    },
    /// Change what a token allows
    #[bpaf(command)]
    Update {
        /// The new role: viewer, user, agent or admin
        #[bpaf(long, argument("ROLE"))]
        role: Option<Role>,
        #[bpaf(external(token_settings))]
        settings: TokenSettings,
        /// Replace the token's secret, and print a new access file; its jobs and services keep running
        #[bpaf(long)]
        renew: bool,
        #[bpaf(external(token_target))]
        target: TokenTarget,
    },
    /// List the tokens, without their secrets
    #[bpaf(command)]
    List(#[bpaf(external(cluster_flags))] ClusterFlags),
    /// Delete a token, and end its connections, tasks, jobs and services
    #[bpaf(command)]
    Revoke(#[bpaf(external(token_target))] TokenTarget),
}

#[derive(Bpaf)]
pub struct TokenSettings {
    /// The Unix account for the user's tasks on agents that run as root
    #[bpaf(long, argument("ACCOUNT"))]
    unix_user: Option<String>,
    /// The user's share of a busy cluster, relative to other users [default: 1, or unchanged]
    #[bpaf(long, argument::<String>("N"), parse(values::count), optional)]
    weight: Option<u32>,
    /// The most that the user may hold at once, such as cpus=8, mem=16GiB or gpu=1, or none; repeatable
    #[bpaf(long, argument::<String>("K=N"), parse(quota), many)]
    quota: Vec<Vec<Amount>>,
    /// The --mem for the user's tasks that set none, or none to unset it [default: the master's --default-mem, under a memory quota]
    #[bpaf(long, argument::<String>("SIZE"), parse(default_mem), optional)]
    default_mem: Option<u64>,
    /// The longest that each of the user's tasks and calls may run, or none to unset it [default: the master's --max-time]
    #[bpaf(long, argument::<String>("TIME"), parse(max_time), optional)]
    max_time: Option<Duration>,
}

fn max_time(text: String) -> Result<Duration, &'static str> {
    if text == "none" { Ok(Duration::ZERO) } else { values::duration(text) }
}

fn default_mem(text: String) -> Result<u64, &'static str> {
    if text == "none" { Ok(0) } else { values::size(text) }
}

fn quota(text: String) -> Result<Vec<Amount>, &'static str> {
    parse_quota(&text)
}

impl TokenSettings {
    fn into_changes(self, role: Option<Role>) -> Changes {
        let mut changes = Changes::default();
        changes.role = role;
        changes.unix_user = self.unix_user;
        changes.weight = self.weight;
        changes.quota = (!self.quota.is_empty()).then(|| self.quota.concat());
        changes.default_mem_bytes = self.default_mem;
        changes.max_time = self.max_time;
        changes
    }
}

#[derive(Bpaf)]
pub struct TokenTarget {
    #[bpaf(external(cluster_flags))]
    common: ClusterFlags,
    /// The token's name, which is also the user's name
    #[bpaf(positional("NAME"))]
    name: String,
}

fn connect(common: &ClusterFlags) -> Result<Users, Failure> {
    common.connect("a token").map(Users::from)
}

pub fn run(command: TokenCommand, sink: &mut Sink) -> Result<u8, Failure> {
    let text = match command {
        TokenCommand::Create { role, settings, target } => {
            let user = settings.into_changes(None).apply(UserInfo::new(target.name, role));
            user.check_new().map_err(Failure::usage)?;
            let access = connect(&target.common)?.create(user.clone())?;
            if role == Role::User && user.unix_user.is_empty() {
                sink.say(&format!(
                    "agents that root runs refuse {}'s tasks, until it has a --unix-user",
                    user.name
                ))?;
            }
            with_access(&user, access, target.common.json)
        }
        TokenCommand::Update { role, settings, renew, target } => {
            let mut users = connect(&target.common)?;
            let sets_limits = settings.quota.iter().any(|limits| !limits.is_empty());
            let old = users.list()?.into_iter().find(|user| user.name == target.name);
            let user = users.update(&target.name, settings.into_changes(role))?;
            let mut dropped = old.map(|old| old.quota).unwrap_or_default();
            dropped.retain(|old| user.quota.iter().all(|new| new.name != old.name));
            if sets_limits && !dropped.is_empty() {
                let [whole, dropped] = [[&*dropped, &user.quota].concat(), dropped]
                    .map(|it| Quota::new(&it).unwrap_or_default());
                sink.say(&format!(
                    "--quota replaces all limits, so {dropped} is dropped\n  hint: to keep it, give --quota {whole}"
                ))?;
            }
            if renew {
                with_access(&user, users.renew(&target.name)?, target.common.json)
            } else {
                list(&[user], target.common.json)
            }
        }
        TokenCommand::List(common) => list(&connect(&common)?.list()?, common.json),
        TokenCommand::Revoke(target) => {
            connect(&target.common)?.revoke(&target.name).map(|()| String::new())?
        }
    };
    sink.write(Stream::Stdout, text.as_bytes()).map(|()| status::SUCCESS)
}

/// `kaon whoami`.
pub fn whoami(common: &ClusterFlags, sink: &mut Sink) -> Result<u8, Failure> {
    let text = list(&[connect(common)?.caller()?], common.json);
    sink.write(Stream::Stdout, text.as_bytes()).map(|()| status::SUCCESS)
}

fn with_access(user: &UserInfo, access: String, is_json: bool) -> String {
    if !is_json {
        return access;
    }
    let mut object = json::user(user);
    object["access"] = access.into();
    format!("{object}\n")
}

fn list(users: &[UserInfo], is_json: bool) -> String {
    if is_json {
        return users.iter().map(|user| format!("{}\n", json::user(user))).collect();
    }
    let row = |user: &UserInfo| {
        let quota = Quota::new(&user.quota).unwrap_or_default().to_string();
        vec![
            user.name.clone(),
            user.role.word().into(),
            user.unix_user.clone(),
            user.weight.to_string(),
            quota,
            match user.default_mem_bytes {
                0 => String::new(),
                bytes => ByteSize(bytes).display().iec().to_string(),
            },
            match user.max_time_us {
                0 => String::new(),
                us => values::format_duration(Duration::from_micros(us)),
            },
        ]
    };
    crate::output::table::text(
        &["NAME", "ROLE", "UNIX USER", "WEIGHT", "QUOTA", "DEFAULT MEM", "MAX TIME"],
        users.iter().map(row),
    )
}
