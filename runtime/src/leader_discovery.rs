//! Finds the leader among several masters, and notices when another has taken over.
//!
//! A leader that is paused or cut off closes no connection. So a thread **looks out** at each standby, on a connection
//! that is silent until a new epoch begins. It then ends the connections to the old leader, and their owners dial again.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use kaon_schema::Message;
use kaon_schema::message::{Endpoint, Masters};

use crate::dial::{dial, dial_first};
use crate::{DialError, Link, LinkError};

/// A lookout waits about this long before each dial. Most commands have ended before the first.
const LOOKOUT_PAUSE: Duration = Duration::from_millis(500);
/// How soon a lookout notices that it is no longer wanted.
const LOOKOUT_PATIENCE: Duration = Duration::from_secs(10);
const MOST_STANDBYS: usize = 16;

/// The newest word on who leads. No I/O.
#[derive(Clone, Debug, Default)]
pub struct Leadership(Masters);

impl Leadership {
    /// Takes note of a master's word, unless it is of an earlier epoch.
    pub fn learn(&mut self, masters: &Masters) {
        if masters.epoch >= self.0.epoch && masters.epoch > 0 {
            self.0 = masters.clone();
            self.0.standbys.truncate(MOST_STANDBYS);
        }
    }

    /// Given what a daemon's welcome said, whether to obey it. A single master shows no epoch, and gives way to any that does.
    pub fn admit(&mut self, masters: Option<&Masters>) -> Result<(), LinkError> {
        masters.inspect(|masters| self.learn(masters));
        match masters.map_or((0, true), |it| (it.epoch, it.is_leader)) {
            (_, false) => Err(LinkError::StandsBy),
            (epoch, true) if epoch < self.0.epoch => Err(LinkError::Deposed(self.0.epoch)),
            _ => Ok(()),
        }
    }
}

/// What a dialer has learnt of a cluster's masters. Clones share it, and its lookouts end with the last.
#[derive(Clone, Default)]
pub struct LeaderDiscovery(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    leadership: Leadership,
    certificate: String,
    token: String,
    /// The addresses of possible standbys that the last word left out.
    untold: Vec<Vec<String>>,
    /// By their standby's addresses, with whether each is connected.
    lookouts: BTreeMap<Vec<String>, bool>,
    /// With the epoch of the leader that each leads to.
    watched: Vec<(u32, Weak<OwnedFd>)>,
}

impl Known {
    fn standbys(&self) -> impl Iterator<Item = &Vec<String>> {
        self.leadership.0.standbys.iter().map(|it| &it.addresses).chain(&self.untold)
    }
}

/// While this lives, a link to a leader is ended once another has taken over.
pub struct Watch {
    leader_discovery: LeaderDiscovery,
    _socket: Arc<OwnedFd>,
}

impl Watch {
    /// For what the leader says later.
    pub fn learn(&self, masters: &Masters) {
        self.leader_discovery.learn(masters);
    }
}

impl LeaderDiscovery {
    /// Connects to a shard of the master that leads, which need not be among the endpoint's addresses.
    pub fn dial(&self, endpoint: &Endpoint, shard: u32, token: &str) -> Result<Link, DialError> {
        self.show(&endpoint.certificate, token);
        let attempt = |addresses| {
            // The master on this host may be one that hangs.
            let socket = if self.epoch() == 0 { endpoint.socket.clone() } else { String::new() };
            dial_first(&Endpoint { addresses, socket, ..endpoint.clone() }, shard, token, |link| {
                self.admit(link)
            })
        };
        let (addresses, standby) = self.worth_trying(endpoint);
        let mut link = attempt(addresses).or_else(|error| {
            let named = self.known().leadership.0.leader.clone();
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
            let socket = Arc::new(socket);
            self.known().watched.push((masters.epoch, Arc::downgrade(&socket)));
            link.watch = Some(Watch { leader_discovery: self.clone(), _socket: socket });
            // The access file may list a master that has only just started, and that the leader has yet to hear of.
            let is_untold = |address: &&String| {
                let mut told = masters.standbys.iter().flat_map(|it| &it.addresses).chain(&masters.leader);
                *address != link.peer() && !told.any(|it| it == *address)
            };
            let untold = endpoint.addresses.iter().filter(is_untold).map(|it| vec![it.clone()]);
            // Its leader may have been replaced since its welcome.
            self.learn_beside(&masters, untold.take(MOST_STANDBYS).collect());
        }
        Ok(link)
    }

    /// Sets what lookouts trust and show. What was learnt of another cluster is dropped.
    pub fn show(&self, certificate: &str, token: &str) {
        let mut known = self.known();
        if known.certificate != certificate {
            (known.leadership, known.certificate) = (Leadership::default(), certificate.into());
        }
        known.token = token.into();
    }

    /// Takes note of a master's word, and acts on it.
    pub fn learn(&self, masters: &Masters) {
        self.learn_beside(masters, Vec::new());
    }

    fn learn_beside(&self, masters: &Masters, others: Vec<Vec<String>>) {
        let mut known = self.known();
        let Known { leadership, untold, watched, .. } = &mut *known;
        leadership.learn(masters);
        if masters.epoch == leadership.0.epoch {
            *untold = others;
        }
        watched.retain(|(epoch, socket)| match socket.upgrade() {
            Some(socket) if *epoch < leadership.0.epoch => {
                let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
                false
            }
            socket => socket.is_some(),
        });
        for addresses in Vec::from_iter(known.standbys().cloned()) {
            if !known.lookouts.contains_key(&addresses) {
                let lookout = Lookout { known: Arc::downgrade(&self.0), addresses: addresses.clone() };
                let thread = std::thread::Builder::new().name("kaon-lookout".into()).spawn(|| lookout.run());
                known.lookouts.extend(thread.ok().map(|_| (addresses, false)));
            }
        }
    }

    /// The highest that any master has spoken of, or 0 for a single one.
    pub fn epoch(&self) -> u32 {
        self.known().leadership.0.epoch
    }

    /// The newest word that it has.
    pub fn masters(&self) -> Masters {
        self.known().leadership.0.clone()
    }

    /// The addresses of the leader, then the endpoint's, and then those of the standbys.
    pub fn addresses(&self, endpoint: &Endpoint) -> Vec<String> {
        let Masters { leader, standbys, .. } = self.known().leadership.0.clone();
        let (mut all, standbys) = (leader, standbys.into_iter().flat_map(|it| it.addresses));
        for address in endpoint.addresses.iter().cloned().chain(standbys) {
            if !all.contains(&address) {
                all.push(address);
            }
        }
        all
    }

    /// Once a lookout is connected, whose standby is then named, the standbys are left to the lookouts. They need no
    /// crowd of dialers, and one of them may be a deposed leader that hangs.
    fn worth_trying(&self, endpoint: &Endpoint) -> (Vec<String>, Option<String>) {
        let (mut addresses, known) = (self.addresses(endpoint), self.known());
        let standby =
            known.lookouts.iter().find(|&(_, &is_connected)| is_connected).and_then(|(its, _)| its.first());
        addresses.retain(|address| standby.is_none() || known.standbys().all(|it| !it.contains(address)));
        (addresses, standby.cloned())
    }

    fn admit(&self, link: &Link) -> Result<(), LinkError> {
        link.masters.iter().for_each(|masters| self.learn(masters));
        self.known().leadership.admit(link.masters.as_deref())
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Lookout {
    known: Weak<Mutex<Known>>,
    addresses: Vec<String>,
}

impl Lookout {
    fn run(self) -> Option<()> {
        loop {
            let [jitter] = crate::tls::random();
            std::thread::sleep(LOOKOUT_PAUSE / 2 + LOOKOUT_PAUSE * jitter.into() / 256);
            let (endpoint, token) = self.report(None, false)?;
            if let Ok(mut link) = dial(&endpoint, 0, &token) {
                let mut news = link.masters.take().map(|masters| *masters);
                let stands_by = news.as_ref().is_some_and(|masters| !masters.is_leader);
                while self.report(news.take(), stands_by).map(|_| stands_by)? {
                    match link.receive(Some(Instant::now() + LOOKOUT_PATIENCE)) {
                        Ok(Message::Masters(masters)) => news = Some(masters),
                        Err(LinkError::Silent) => {}
                        _ => break,
                    }
                }
                self.report(None, false)?;
            }
        }
    }

    /// Returns what to dial and to show, unless its master is no longer a standby of anybody's concern.
    fn report(&self, news: Option<Masters>, is_connected: bool) -> Option<(Endpoint, String)> {
        let leader_discovery = LeaderDiscovery(self.known.upgrade()?);
        news.inspect(|masters| leader_discovery.learn(masters));
        let mut known = leader_discovery.known();
        if known.standbys().all(|standby| *standby != self.addresses) {
            known.lookouts.remove(&self.addresses);
            return None;
        }
        known.lookouts.insert(self.addresses.clone(), is_connected);
        let (addresses, certificate) = (self.addresses.clone(), known.certificate.clone());
        Some((Endpoint { addresses, certificate, ..Endpoint::default() }, known.token.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_is_refused_once_any_master_has_spoken_of_a_later_epoch() {
        let word = |epoch, is_leader| Masters { epoch, is_leader, ..Masters::default() };
        let mut leadership = Leadership::default();
        assert!(leadership.admit(Some(&word(3, true))).is_ok());
        assert!(matches!(leadership.admit(Some(&word(4, false))), Err(LinkError::StandsBy)));
        assert!(matches!(leadership.admit(Some(&word(3, true))), Err(LinkError::Deposed(4))));
        assert!(leadership.admit(Some(&word(4, true))).is_ok() && leadership.admit(None).is_err());
    }
}
