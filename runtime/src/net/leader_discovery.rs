//! Finds the leader among several masters, and notices when another has taken over.
//!
//! A leader that is paused or cut off closes no connection. Heartbeats would take longer than its lease, and can't tell
//! a hung leader from a slow one. So a **standby watcher** thread keeps a connection to each standby, which is silent
//! until a new epoch begins. The watcher then shuts down the connections to the old leader, and their owners dial again.

use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use kaon_schema::Message;
use kaon_schema::message::{Endpoint, Masters};

use super::dial::{DialError, dial, dial_first_accepted};
use super::link::Link;
use super::wire::LinkError;

/// A watcher waits about this long before each dial. Most commands have ended before the first.
const WATCHER_PAUSE: Duration = Duration::from_millis(500);
/// How soon a watcher notices that it is no longer wanted.
const WATCHER_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const MAX_STANDBYS: usize = 16;

/// The newest report of who leads. No I/O.
#[derive(Clone, Debug, Default)]
pub struct Leadership(Masters);

impl Leadership {
    /// Records a master's report, unless it is from an earlier epoch.
    pub fn learn(&mut self, masters: &Masters) {
        if masters.epoch >= self.0.epoch && masters.epoch > 0 {
            self.0 = masters.clone();
            self.0.standbys.truncate(MAX_STANDBYS);
        }
    }

    /// Given what a daemon's welcome said, whether to obey it. A single master shows no epoch, and gives way to any that does.
    pub fn admit(&mut self, masters: Option<&Masters>) -> Result<(), LinkError> {
        if let Some(masters) = masters {
            self.learn(masters);
        }
        match masters.map_or((0, true), |it| (it.epoch, it.is_leader)) {
            (_, false) => Err(LinkError::StandsBy),
            (epoch, true) if epoch < self.0.epoch => Err(LinkError::Deposed(self.0.epoch)),
            _ => Ok(()),
        }
    }
}

/// What a dialer has learnt of a cluster's masters. Clones share it, and its watchers end with the last.
#[derive(Clone, Default)]
pub struct LeaderDiscovery(Arc<Mutex<DiscoveryState>>);

#[derive(Default)]
struct DiscoveryState {
    leadership: Leadership,
    certificate: String,
    token: String,
    /// The addresses of possible standbys that the last report left out.
    unlisted: Vec<Vec<String>>,
    /// By their standby's addresses, with whether each is connected.
    watchers: BTreeMap<Vec<String>, bool>,
    /// Sockets to leaders, each with its leader's epoch.
    watched: Vec<(u32, Weak<OwnedFd>)>,
}

impl DiscoveryState {
    fn standbys(&self) -> impl Iterator<Item = &Vec<String>> {
        self.leadership.0.standbys.iter().map(|it| &it.addresses).chain(&self.unlisted)
    }
}

/// While this lives, a link to a leader is ended once another has taken over.
pub struct LeaderWatch {
    leader_discovery: LeaderDiscovery,
    _socket: Arc<OwnedFd>,
}

impl LeaderWatch {
    /// Records a later report from the leader.
    pub fn learn(&self, masters: &Masters) {
        self.leader_discovery.learn(masters);
    }
}

impl LeaderDiscovery {
    /// Connects to a shard of the master that leads, which need not be among the endpoint's addresses.
    pub fn dial(&self, endpoint: &Endpoint, shard: u32, token: &str) -> Result<Link, DialError> {
        self.set_credentials(&endpoint.certificate, token);
        let attempt = |addresses| {
            // The master on this host may be one that hangs.
            let socket = if self.epoch() == 0 { endpoint.socket.clone() } else { String::new() };
            dial_first_accepted(&Endpoint { addresses, socket, ..endpoint.clone() }, shard, token, |link| {
                self.admit(link)
            })
        };
        let (addresses, standby) = self.worth_trying(endpoint);
        let mut link = attempt(addresses).or_else(|error| {
            let named = self.state().leadership.0.leader.clone();
            match standby {
                _ if error.is_election() && !named.is_empty() && !named.contains(&error.address) => {
                    attempt(named).map_err(|second| if second.is_refusal() { second } else { error })
                }
                Some(address) if !error.is_refusal() => {
                    Err(DialError { address, cause: LinkError::StandsBy })
                }
                _ => Err(error),
            }
        })?;
        if let Some((masters, socket)) = link.masters.take().zip(link.as_fd().try_clone_to_owned().ok()) {
            link.watch = Some(self.watch(socket, masters.epoch, link.peer(), &masters, endpoint));
        }
        Ok(link)
    }

    /// Shuts down a socket to the leader of `epoch`, at `peer`, once another has taken over. `masters` is the latest report.
    pub fn watch(
        &self,
        socket: OwnedFd,
        epoch: u32,
        peer: &str,
        masters: &Masters,
        endpoint: &Endpoint,
    ) -> LeaderWatch {
        let socket = Arc::new(socket);
        self.state().watched.push((epoch, Arc::downgrade(&socket)));
        // The access file may list a master that has only just started, and that the leader has yet to hear of.
        let is_unlisted = |address: &&String| {
            let mut told = masters.standbys.iter().flat_map(|it| &it.addresses).chain(&masters.leader);
            *address != peer && !told.any(|it| it == *address)
        };
        let unlisted = endpoint.addresses.iter().filter(is_unlisted).map(|it| vec![it.clone()]);
        // Its leader may have been replaced since its welcome.
        self.learn_with_unlisted(masters, unlisted.take(MAX_STANDBYS).collect());
        LeaderWatch { leader_discovery: self.clone(), _socket: socket }
    }

    /// Sets the certificate and token that watchers use. What was learnt of another cluster is dropped.
    pub fn set_credentials(&self, certificate: &str, token: &str) {
        let mut state = self.state();
        if state.certificate != certificate {
            state.leadership = Leadership::default();
            state.certificate = certificate.into();
        }
        state.token = token.into();
    }

    /// Records a master's report. Ends links to older leaders, and starts a watcher for each new standby.
    pub fn learn(&self, masters: &Masters) {
        self.learn_with_unlisted(masters, Vec::new());
    }

    fn learn_with_unlisted(&self, masters: &Masters, others: Vec<Vec<String>>) {
        let mut state = self.state();
        let DiscoveryState { leadership, unlisted, watched, .. } = &mut *state;
        leadership.learn(masters);
        if masters.epoch == leadership.0.epoch {
            *unlisted = others;
        }
        watched.retain(|(epoch, socket)| match socket.upgrade() {
            Some(socket) if *epoch < leadership.0.epoch => {
                let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
                false
            }
            socket => socket.is_some(),
        });
        for addresses in Vec::from_iter(state.standbys().cloned()) {
            if let Entry::Vacant(entry) = state.watchers.entry(addresses.clone()) {
                let watcher = StandbyWatcher { state: Arc::downgrade(&self.0), addresses };
                let thread = std::thread::Builder::new().name("kaon-standby".into()).spawn(|| watcher.run());
                if thread.is_ok() {
                    entry.insert(false);
                }
            }
        }
    }

    /// The highest epoch that any master has reported, or 0 with a single master.
    pub fn epoch(&self) -> u32 {
        self.state().leadership.0.epoch
    }

    /// The newest report.
    pub fn masters(&self) -> Masters {
        self.state().leadership.0.clone()
    }

    /// The addresses of the leader, then the endpoint's, and then those of the standbys.
    pub fn addresses(&self, endpoint: &Endpoint) -> Vec<String> {
        let Masters { leader, standbys, .. } = self.state().leadership.0.clone();
        let (mut all, standbys) = (leader, standbys.into_iter().flat_map(|it| it.addresses));
        for address in endpoint.addresses.iter().cloned().chain(standbys) {
            if !all.contains(&address) {
                all.push(address);
            }
        }
        all
    }

    /// The addresses to dial, and a standby to which a watcher is connected, if there is one. In that case no standby is
    /// dialed: they need no crowd of dialers, and one of them may be a deposed leader that hangs.
    fn worth_trying(&self, endpoint: &Endpoint) -> (Vec<String>, Option<String>) {
        let (mut addresses, state) = (self.addresses(endpoint), self.state());
        let standby =
            state.watchers.iter().find(|&(_, &is_connected)| is_connected).and_then(|(its, _)| its.first());
        addresses.retain(|address| standby.is_none() || state.standbys().all(|it| !it.contains(address)));
        (addresses, standby.cloned())
    }

    fn admit(&self, link: &Link) -> Result<(), LinkError> {
        if let Some(masters) = &link.masters {
            self.learn(masters);
        }
        self.state().leadership.admit(link.masters.as_deref())
    }

    fn state(&self) -> MutexGuard<'_, DiscoveryState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct StandbyWatcher {
    state: Weak<Mutex<DiscoveryState>>,
    addresses: Vec<String>,
}

impl StandbyWatcher {
    fn run(self) -> Option<()> {
        loop {
            let [jitter] = super::tls::random();
            std::thread::sleep(WATCHER_PAUSE / 2 + WATCHER_PAUSE * jitter.into() / 256);
            let (endpoint, token) = self.report(None, false)?;
            if let Ok(mut link) = dial(&endpoint, 0, &token) {
                let mut reported = link.masters.take().map(|masters| *masters);
                let stands_by = reported.as_ref().is_some_and(|masters| !masters.is_leader);
                loop {
                    self.report(reported.take(), stands_by)?;
                    if !stands_by {
                        break;
                    }
                    match link.receive(Some(Instant::now() + WATCHER_CHECK_INTERVAL)) {
                        Ok(Message::Masters(masters)) => reported = Some(masters),
                        Err(LinkError::Silent) => {}
                        _ => break,
                    }
                }
                self.report(None, false)?;
            }
        }
    }

    /// Records the watcher's state. Returns the endpoint and token to dial, or `None` if the watcher should end.
    fn report(&self, reported: Option<Masters>, is_connected: bool) -> Option<(Endpoint, String)> {
        let leader_discovery = LeaderDiscovery(self.state.upgrade()?);
        if let Some(masters) = &reported {
            leader_discovery.learn(masters);
        }
        let mut state = leader_discovery.state();
        if state.standbys().all(|standby| *standby != self.addresses) {
            state.watchers.remove(&self.addresses);
            return None;
        }
        state.watchers.insert(self.addresses.clone(), is_connected);
        let (addresses, certificate) = (self.addresses.clone(), state.certificate.clone());
        Some((Endpoint { addresses, certificate, ..Endpoint::default() }, state.token.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_is_refused_once_any_master_has_spoken_of_a_later_epoch() {
        let masters = |epoch, is_leader| Masters { epoch, is_leader, ..Masters::default() };
        let mut leadership = Leadership::default();
        assert!(leadership.admit(Some(&masters(3, true))).is_ok());
        assert!(matches!(leadership.admit(Some(&masters(4, false))), Err(LinkError::StandsBy)));
        assert!(matches!(leadership.admit(Some(&masters(3, true))), Err(LinkError::Deposed(4))));
        assert!(leadership.admit(Some(&masters(4, true))).is_ok() && leadership.admit(None).is_err());
    }
}
