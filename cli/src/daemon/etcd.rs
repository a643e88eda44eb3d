//! The `--etcd` flags, which `kaon master` and `kaon etcd` share.

use std::path::PathBuf;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_etcd::{EtcdCredentials, EtcdMembers};
use kaon_master::{Compaction, EtcdConfig};

use crate::failure::Failure;
use crate::flags::values;

const DEFAULT_LEASE: Duration = Duration::from_secs(5);

#[derive(Bpaf, Default, PartialEq)]
pub struct EtcdFlags {
    /// The etcd members that store the cluster's state, as http://HOST:2379, separated by commas
    #[bpaf(long("etcd"), argument("URLS"), many)]
    urls: Vec<String>,
    /// The prefix of the cluster's keys in etcd [default: /kaon]
    #[bpaf(long, argument::<String>("KEY"), parse(prefix), optional)]
    etcd_prefix: Option<String>,
    /// The value of etcd's --quota-backend-bytes [default: 2GiB]
    #[bpaf(long, argument::<String>("SIZE"), parse(quota), optional)]
    etcd_quota: Option<u64>,
    /// Whether the leader compacts etcd's history, which affects all keys: always, never, or auto for only when etcd has no other keys [default: auto]
    #[bpaf(long, argument::<String>("WHEN"), parse(compaction), optional)]
    etcd_compact: Option<Compaction>,
    /// The certificate authority that signed etcd's certificates [default: the system's]
    #[bpaf(long, argument("FILE"))]
    etcd_cacert: Option<PathBuf>,
    /// A client certificate for etcd
    #[bpaf(long, argument("FILE"))]
    etcd_cert: Option<PathBuf>,
    /// The private key of --etcd-cert
    #[bpaf(long, argument("FILE"))]
    etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as
    #[bpaf(long, argument("NAME"))]
    etcd_user: Option<String>,
    /// A file whose first line is that user's password
    #[bpaf(long, argument("FILE"))]
    etcd_password_file: Option<PathBuf>,
}

fn prefix(text: String) -> Result<String, &'static str> {
    let prefix = text.trim_end_matches('/');
    let is_valid = (1..=256).contains(&prefix.len()) && !prefix.contains(char::is_control);
    is_valid.then(|| prefix.into()).ok_or("give a key of up to 256 bytes, such as /kaon")
}

pub fn lease(text: String) -> Result<Duration, &'static str> {
    let is_valid = |time: &Duration| time.subsec_nanos() == 0 && (2..=3600).contains(&time.as_secs());
    values::duration(text).ok().filter(is_valid).ok_or("give whole seconds, from 2s to 1h")
}

fn quota(text: String) -> Result<u64, &'static str> {
    values::size(text).ok().filter(|&bytes| bytes >= 16 << 20).ok_or("give a size of 16MiB or more")
}

fn compaction(text: String) -> Result<Compaction, &'static str> {
    match &*text {
        "auto" => Ok(Compaction::Auto),
        "always" => Ok(Compaction::Always),
        "never" => Ok(Compaction::Never),
        _ => Err("give auto, always or never"),
    }
}

impl EtcdFlags {
    /// Returns `None` if no etcd flag is given.
    pub fn config(self, lease: Option<Duration>) -> Result<Option<EtcdConfig>, Failure> {
        if self == Self::default() && lease.is_none() {
            return Ok(None);
        } else if self.urls.is_empty() {
            return Err(Failure::usage("a flag for etcd is given, and --etcd is not")
                .hint("name its members, as in --etcd http://etcd-1:2379,http://etcd-2:2379"));
        }
        let login =
            match both(self.etcd_user, self.etcd_password_file, "--etcd-user and --etcd-password-file")? {
                Some((name, file)) => {
                    let text = kaon_runtime::state::read_text(&file);
                    let text =
                        text.map_err(|error| Failure::usage(format!("can't read the password in {error}")))?;
                    Some((name, text.lines().next().unwrap_or_default().into()))
                }
                None => None,
            };
        let identity = both(self.etcd_cert, self.etcd_key, "--etcd-cert and --etcd-key")?;
        let urls =
            self.urls.iter().flat_map(|urls| urls.split(',')).map(str::trim).filter(|url| !url.is_empty());
        let credentials = EtcdCredentials { authority: self.etcd_cacert, identity, login };
        let members = EtcdMembers::new(&Vec::from_iter(urls.map(String::from)), &credentials);
        Ok(Some(EtcdConfig {
            members: members.map_err(|fault| Failure::usage(format!("--etcd: {fault}")))?,
            prefix: self.etcd_prefix.unwrap_or("/kaon".into()),
            lease: lease.unwrap_or(DEFAULT_LEASE),
            quota_bytes: self.etcd_quota.unwrap_or(2 << 30),
            compaction: self.etcd_compact.unwrap_or_default(),
        }))
    }
}

fn both<A, B>(one: Option<A>, other: Option<B>, names: &str) -> Result<Option<(A, B)>, Failure> {
    if one.is_some() != other.is_some() {
        return Err(Failure::usage(format!("{names} go together")).hint("give both, or neither"));
    }
    Ok(one.zip(other))
}
