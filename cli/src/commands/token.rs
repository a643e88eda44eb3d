//! `kaon token`.

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::users::{Amount, Changes, Quota, Role, UserInfo, Users, parse_quota};
use kaon_client::{Stream, json};

use crate::cluster::connect::{Common, common};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::Sink;

#[derive(Bpaf)]
pub enum Command {
    /// Make a token, and print an access file that has it
    #[bpaf(
        command,
        footer("For example: (umask 077; kaon token create ada --role user --unix-user ada > ada.toml)")
    )]
    Create {
        /// viewer lists things, user also runs their own, agent only joins agents, and admin does all
        #[bpaf(long, argument("ROLE"))]
        role: Role,
        #[bpaf(external)]
        terms: Terms,
        #[bpaf(external)]
        one: One,
    },
    /// Change what a token allows
    #[bpaf(command)]
    Update {
        /// viewer, user, agent or admin
        #[bpaf(long, argument("ROLE"))]
        role: Option<Role>,
        #[bpaf(external)]
        terms: Terms,
        /// Replace its secret, and print a new access file; its jobs and services go on
        #[bpaf(long)]
        renew: bool,
        #[bpaf(external)]
        one: One,
    },
    /// List the tokens, without their secrets
    #[bpaf(command)]
    List(#[bpaf(external(common))] Common),
    /// Delete a token, and end its connections, tasks, jobs and services
    #[bpaf(command)]
    Revoke(#[bpaf(external(one))] One),
}

#[derive(Bpaf)]
pub struct Terms {
    /// What its tasks run as on an agent that root runs
    #[bpaf(long, argument("ACCOUNT"))]
    unix_user: Option<String>,
    /// Its share of a busy cluster, relative to other users' [default: 1, or the one that it has]
    #[bpaf(long, argument::<String>("N"), parse(values::count), optional)]
    weight: Option<u32>,
    /// The most that it may have at once, such as cpus=8, mem=16GiB or gpu=1, or none; repeatable
    #[bpaf(long, argument::<String>("K=N"), parse(quota), many)]
    quota: Vec<Vec<Amount>>,
    /// The --mem of its tasks that give none, or none [default: the master's, under a quota of memory]
    #[bpaf(long, argument::<String>("SIZE"), parse(default_mem), optional)]
    default_mem: Option<u64>,
}

fn default_mem(text: String) -> Result<u64, &'static str> {
    if text == "none" { Ok(0) } else { values::size(text) }
}

fn quota(text: String) -> Result<Vec<Amount>, &'static str> {
    parse_quota(&text)
}

impl Terms {
    fn into_changes(self, role: Option<Role>) -> Changes {
        let mut changes = Changes::default();
        (changes.role, changes.unix_user, changes.weight) = (role, self.unix_user, self.weight);
        changes.quota = (!self.quota.is_empty()).then(|| self.quota.concat());
        changes.default_mem_bytes = self.default_mem;
        changes
    }
}

#[derive(Bpaf)]
pub struct One {
    #[bpaf(external)]
    common: Common,
    /// The token's name, which is its user's
    #[bpaf(positional("NAME"))]
    name: String,
}

fn connect(common: &Common) -> Result<Users, Failure> {
    common.connect("a token").map(Users::from)
}

pub fn run(command: Command, sink: &mut Sink) -> Result<u8, Failure> {
    let text = match command {
        Command::Create { role, terms, one } => {
            let user = terms.into_changes(None).apply(UserInfo::new(one.name, role));
            user.check_new().map_err(Failure::usage)?;
            let access = connect(&one.common)?.create(user.clone())?;
            if role == Role::User && user.unix_user.is_empty() {
                sink.say(&format!(
                    "agents that root runs refuse {}'s tasks, until it has a --unix-user",
                    user.name
                ))?;
            }
            with_access(&user, access, one.common.json)
        }
        Command::Update { role, terms, renew, one } => {
            let mut users = connect(&one.common)?;
            let sets_limits = terms.quota.iter().any(|limits| !limits.is_empty());
            let old = users.list()?.into_iter().find(|user| user.name == one.name);
            let user = users.update(&one.name, terms.into_changes(role))?;
            let mut dropped = old.map(|old| old.quota).unwrap_or_default();
            dropped.retain(|old| user.quota.iter().all(|new| new.name != old.name));
            if sets_limits && !dropped.is_empty() {
                let [whole, dropped] = [[&*dropped, &user.quota].concat(), dropped]
                    .map(|it| Quota::new(&it).unwrap_or_default());
                sink.say(&format!(
                    "--quota replaces all limits, so {dropped} is dropped\n  hint: to keep it, give --quota {whole}"
                ))?;
            }
            match renew {
                true => with_access(&user, users.renew(&one.name)?, one.common.json),
                false => list(&[user], one.common.json),
            }
        }
        Command::List(common) => list(&connect(&common)?.list()?, common.json),
        Command::Revoke(one) => connect(&one.common)?.revoke(&one.name).map(|()| String::new())?,
    };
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
        ]
    };
    crate::output::table::text(
        &["NAME", "ROLE", "UNIX USER", "WEIGHT", "QUOTA", "DEFAULT MEM"],
        users.iter().map(row),
    )
}
