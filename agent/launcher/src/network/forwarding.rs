//! Lets a host that is no router forward the packets of bridges, and no others.
//!
//! Linux forwards a packet only if the link that it came in on allows that. So each link is switched on, behind a guard: a
//! chain that drops whatever isn't for a bridge. The guards outlive a crash, as the switches do, and are the record of
//! what to switch off again. The last bridge on the host does that, or else the next launcher to start.
//!
//! `ip_forward` itself stays the host's. Once something else sets it, the guards go and the links stay on.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use netlink_bindings::nftables::{CmpOps, VerdictCode};
use netlink_socket2::NetlinkSocket;

use super::nftables::{self, End, Rule, Transaction};
use super::rules::{FORWARDING, NAME_PREFIX, is_bridge_name};

const SETTINGS: &str = "/proc/sys/net/ipv4/conf";
/// It has a chain for each link that was switched on, with the link's name.
const GUARDS: &CStr = c"kaon-forwarding";

#[derive(Default)]
pub(super) struct Forwarding {
    socket: NetlinkSocket,
    /// The links that any bridge is known to have switched on. A flush of the host's rules takes their guards away.
    switched: BTreeSet<CString>,
}

impl Forwarding {
    /// Call it once the bridge has its table, and then from time to time, for links that come later.
    pub fn enable(&mut self) -> io::Result<()> {
        if forwards(c"all") {
            self.switched.clear();
            return self.remove_guards();
        }
        let guarded = nftables::chain_names(&mut self.socket, GUARDS)?;
        let off = Vec::from_iter(host_links()?.into_iter().filter(|link| !forwards(link)));
        self.switched.extend(guarded.iter().chain(&off).cloned());
        for link in self.switched.iter().filter(|link| !guarded.contains(link)) {
            let guard = Rule::default()
                .link_name(End::From, CmpOps::Eq, link.to_bytes_with_nul())
                .link_name(End::To, CmpOps::Neq, NAME_PREFIX.as_bytes())
                .verdict(VerdictCode::Drop);
            let added = Transaction::begin(&mut self.socket, GUARDS).add_table().add_chain(
                link,
                &FORWARDING,
                &[guard],
            );
            unless(io::ErrorKind::AlreadyExists, added.commit())?;
        }
        off.iter().try_for_each(|link| set_link_option(link, "forwarding", true))
    }

    /// Undoes that, if the host has no bridge. Call it once the bridge's table is gone.
    pub fn restore(&mut self) -> io::Result<()> {
        if self.has_bridge()? {
            return Ok(());
        }
        if !forwards(c"all") {
            self.switched.extend(nftables::chain_names(&mut self.socket, GUARDS)?);
            self.switched.iter().try_for_each(|link| set_link_option(link, "forwarding", false))?;
        }
        self.remove_guards()?;
        // One that began meanwhile may have found the links still on.
        if self.has_bridge()? { self.enable() } else { Ok(()) }
    }

    /// Does what the last bridge would have done, if its launcher was killed.
    pub fn restore_after_crash() -> io::Result<()> {
        // The first test keeps a host that has never had a bridge from loading nftables.
        if forwards(c"all") || host_links()?.iter().any(|link| forwards(link)) {
            let mut forwarding = Self::default();
            if forwarding.has_guards()? {
                return forwarding.restore();
            }
        }
        Ok(())
    }

    fn has_bridge(&mut self) -> io::Result<bool> {
        Ok(nftables::table_names(&mut self.socket)?.iter().any(|name| is_bridge_name(name)))
    }

    fn has_guards(&mut self) -> io::Result<bool> {
        Ok(nftables::table_names(&mut self.socket)?.iter().any(|name| **name == *GUARDS))
    }

    fn remove_guards(&mut self) -> io::Result<()> {
        if !self.has_guards()? {
            return Ok(());
        }
        unless(io::ErrorKind::NotFound, Transaction::begin(&mut self.socket, GUARDS).remove_table().commit())
    }
}

/// Sets one of a link's IPv4 options, unless the link has gone.
pub(super) fn set_link_option(link: &CStr, option: &str, is_on: bool) -> io::Result<()> {
    unless(io::ErrorKind::NotFound, fs::write(option_path(link, option), if is_on { "1" } else { "0" }))
}

fn option_path(link: &CStr, option: &str) -> PathBuf {
    Path::new(SETTINGS).join(OsStr::from_bytes(link.to_bytes())).join(option)
}

fn forwards(link: &CStr) -> bool {
    fs::read(option_path(link, "forwarding")).is_ok_and(|value| !value.starts_with(b"0"))
}

/// The links by which packets may come from elsewhere.
fn host_links() -> io::Result<Vec<CString>> {
    let names =
        fs::read_dir(SETTINGS)?.flatten().filter_map(|it| CString::new(it.file_name().into_vec()).ok());
    Ok(names
        .filter(|name| !matches!(name.to_bytes(), b"all" | b"default" | b"lo") && !is_bridge_name(name))
        .collect())
}

fn unless(harmless: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
