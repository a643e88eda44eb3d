//! The life of a master in a cluster of several: it stands by, campaigns whenever nobody leads, and leads once it has won.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_etcd::EtcdError;
use kaon_runtime::cores::Pinning;
use kaon_runtime::{Access, LeaderDiscovery, Mailbox, Sender, ShardThread, StartError};
use kaon_schema::message::Masters;

use super::compactor::Compactor;
use super::keyspace::EtcdKeyspace;
use super::lease::EtcdLease;
use super::mirror::LibraryMirror;
use super::quota::EtcdQuota;
use super::registry::{MasterAddresses, MasterRegistry, RegistrySnapshot};
use super::standby::{LeaderInfo, Standby, StandbyMail};
use super::standby_probe::StandbyProbe;
use super::{ElectionHost, EtcdConfig, POLL_INTERVAL, StopReason, Term};
use crate::auth::UserTable;
use crate::daemon::ports::{ConnectionRouter, ListenAddresses, MasterPorts};
use crate::daemon::serve::write_access_files;
use crate::daemon::state_dir::{MemberFile, Secrets};
use crate::metrics::ElectionMeter;
use crate::store::FencedStore;
use crate::{Master, MasterConfig, MasterMail, MasterSettings, ServeError};

/// How often a standby reads who has a token.
const USERS_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct ElectionCandidate<'a> {
    config: &'a MasterConfig,
    etcd: &'a EtcdConfig,
    host: &'a mut dyn ElectionHost,
    registry: MasterRegistry,
    lease: EtcdLease,
    secrets: Secrets,
    member: MemberFile,
    listen_addresses: ListenAddresses,
    addresses: MasterAddresses,
    router: ConnectionRouter,
    standby: Sender<StandbyMail>,
    /// The addresses in its access files.
    listed: Option<Vec<String>>,
}

impl<'a> ElectionCandidate<'a> {
    /// Opens its ports.
    pub fn new(
        config: &'a MasterConfig,
        etcd: &'a EtcdConfig,
        host: &'a mut dyn ElectionHost,
        registry: MasterRegistry,
        secrets: Secrets,
        member: MemberFile,
    ) -> Result<Self, ServeError> {
        let (ports, listen_addresses) = MasterPorts::bind(config, &secrets)?;
        let (standby, mailbox) = Mailbox::new().map_err(StartError::Thread)?;
        let certificate = (!config.http_insecure).then(|| secrets.tls.certificate.clone());
        let gateway = config.gateway.as_ref().map(|it| it.factory.clone());
        ShardThread::spawn(
            "standby".into(),
            Pinning::Unpinned,
            mailbox,
            Standby::new(standby.clone(), certificate, gateway),
        )?
        .started()?;
        let to_standby = standby.clone();
        let router = ConnectionRouter::with_fallback(move |connection, port| {
            _ = to_standby.deliver(vec![StandbyMail::Connected(connection, port)])
        });
        ports.open(&router)?;
        let (addresses, lease) = (MasterAddresses::of(&listen_addresses), EtcdLease::keep(etcd, etcd.lease)?);
        Ok(Self {
            config,
            etcd,
            host,
            registry,
            lease,
            secrets,
            member,
            listen_addresses,
            addresses,
            router,
            standby,
            listed: None,
        })
    }

    pub fn serve(mut self) -> Result<StopReason, ServeError> {
        let ending = self.stand_by().and_then(|outcome| match outcome {
            ControlFlow::Continue(view) => self.lead(view),
            ControlFlow::Break(ending) => Ok(ending),
        });
        // Revoking the lease spares the successor a wait. A deposed leader's has expired, and its shards must stop at once.
        if !matches!(ending, Ok(StopReason::Deposed)) {
            self.lease.revoke(&mut self.registry);
        }
        ending
    }

    /// Continues with the snapshot in which this master has won.
    fn stand_by(&mut self) -> Result<ControlFlow<StopReason, RegistrySnapshot>, ServeError> {
        let (mut users_due, mut rows) = (Instant::now(), FencedStore::new(EtcdKeyspace::new(self.etcd)?, 0));
        let mut last_info = None;
        let mirror = LibraryMirror::start(self.etcd, &self.secrets, &self.config.library_dir)?;
        while !self.host.is_stopping() {
            let Some(view) = self.read_snapshot() else {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            };
            if !view.is_cluster_of(&self.member) {
                return Ok(ControlFlow::Break(StopReason::Deposed));
            }
            if users_due <= Instant::now() {
                let stored = match crate::store::users(&mut rows) {
                    Ok(users) => Some(users),
                    // The cluster's own tokens work from the start. Later, the last users that could be read stay.
                    Err(_) if last_info.is_none() => Some(Vec::new()),
                    Err(_) => None,
                };
                if let Some(stored) = stored {
                    self.standby
                        .send_blocking(StandbyMail::Users(UserTable::new(&self.secrets.tokens, stored)));
                }
                users_due = Instant::now() + USERS_INTERVAL;
            }
            let (leader_info, own) = (LeaderInfo::new(&view, &self.addresses), self.lease.id());
            if own.is_some() && view.leader_lease() == own {
                self.update_access_files(&leader_info.masters)?;
                self.standby.send_blocking(StandbyMail::Leader(leader_info));
                return Ok(ControlFlow::Continue(view));
            }
            mirror.follow(&leader_info.masters);
            if last_info.replace(leader_info.clone()).as_ref() != Some(&leader_info) {
                self.standby.send_blocking(StandbyMail::Leader(leader_info.clone()));
                self.update_access_files(&leader_info.masters)?;
                let ListenAddresses { listen, http, .. } = self.listen_addresses;
                tracing::info!(%listen, %http, "master stands by, and {} leads", leader_info.leader());
            }
            if let (None, Some(lease)) = (&view.leader, own) {
                let outcome = self.registry.campaign(&self.member, lease, &view);
                if self.registry.log_outcome(outcome).is_some() {
                    // See at once who has won.
                    continue;
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(ControlFlow::Break(StopReason::Stopped))
    }

    fn lead(&mut self, mut view: RegistrySnapshot) -> Result<StopReason, ServeError> {
        let epoch = view.epoch.unwrap_or_default();
        let quota = EtcdQuota::new(self.etcd.quota_bytes);
        let Some(master) = self.start(epoch, &quota)? else { return Ok(StopReason::Deposed) };
        // The standbys tell it of a successor even while it can't reach etcd.
        let leader_discovery = LeaderDiscovery::default();
        let _compactor = Compactor::start(self.etcd, quota.clone())?;
        leader_discovery.set_credentials(&self.secrets.tls.certificate, &self.secrets.tokens.agent);
        let probe = StandbyProbe::start(
            epoch,
            self.secrets.tls.certificate.clone(),
            self.secrets.tokens.agent.clone(),
        )?;
        let mut term = self.term(&view, &quota, &probe);
        self.publish(&term, &master, &leader_discovery);
        self.router.turn_to(master.handle(), self.config);
        self.standby.send_blocking(StandbyMail::Retire(term.masters.clone()));
        self.host.on_elected(&self.listen_addresses.access.endpoint())?;
        ElectionMeter::get().leads.set(1);
        self.config.announce(epoch, &self.listen_addresses);
        while !self.host.is_stopping() {
            let newer = self.read_snapshot();
            let is_current = newer.is_some();
            view = newer.unwrap_or(view);
            if view.epoch != Some(epoch)
                || !view.is_cluster_of(&self.member)
                || leader_discovery.epoch() > epoch
                || master.is_deposed()
            {
                tracing::warn!(epoch, "another master has taken over");
                return Ok(StopReason::Deposed);
            }
            if is_current
                && view.leader.is_none()
                && let Some(lease) = self.lease.id()
            {
                // Its lease has expired, and nobody has taken over.
                let outcome = self.registry.reclaim(&self.member, lease, epoch);
                self.registry.log_outcome(outcome);
            }
            let last = std::mem::replace(&mut term, self.term(&view, &quota, &probe));
            if last != term {
                self.publish(&term, &master, &leader_discovery);
            }
            if last.masters.standbys != term.masters.standbys {
                let others = Vec::from_iter(term.masters.standbys.iter().map(|it| &*it.addresses[0]));
                tracing::info!("the other masters are at [{}]", others.join(", "));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        master.stop();
        Ok(StopReason::Stopped)
    }

    /// Returns `None` if etcd became unreachable meanwhile, or another master took over.
    fn start(&mut self, epoch: u32, quota: &EtcdQuota) -> Result<Option<Master>, ServeError> {
        let [mut keys, mut segment_store_keys] =
            [EtcdKeyspace::new(self.etcd)?, EtcdKeyspace::new(self.etcd)?];
        keys.quota = Some(quota.clone());
        segment_store_keys.quota = Some(quota.clone());
        let mut store = FencedStore::new(keys, epoch);
        store.room_for_bundles = self.etcd.quota_bytes / 4;
        let segment_store = store.segment_store(segment_store_keys);
        let settings = MasterSettings {
            keep_output_bytes: self.config.keep_output_bytes.min(self.etcd.max_output_bytes()),
            ..self.config.settings(epoch, &self.secrets.tokens, &self.listen_addresses)
        };
        match store
            .settle()
            .map_err(ServeError::from)
            .and_then(|()| self.config.start(settings, store, segment_store))
        {
            Err(ServeError::Store(error)) if error.is_transient => {
                tracing::warn!("can't take over: {error}");
                self.lease.revoke(&mut self.registry);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// The leader relies only on the lease that the leader key was seen to have.
    fn term(&self, view: &RegistrySnapshot, quota: &EtcdQuota, probe: &StandbyProbe) -> Arc<Term> {
        let masters = Masters {
            is_leader: true,
            trouble: self.registry.trouble().or(quota.shortage()).unwrap_or_default(),
            ..view.masters(Some(&self.member.id))
        };
        let sure_until = self.lease.sure_until(view.leader_lease());
        let outage = self.registry.trouble();
        let is_in_doubt = outage.is_some() || sure_until <= Instant::now();
        let confirmed_until = probe.update(is_in_doubt.then_some(&masters.standbys));
        let current_until = confirmed_until.map_or(sure_until, |until| until.max(sure_until));
        Arc::new(Term { masters, sure_until, current_until, outage, shortage: quota.shortage() })
    }

    fn publish(&mut self, term: &Arc<Term>, master: &Master, leader_discovery: &LeaderDiscovery) {
        let handle = &master.handle;
        for shard in 0..handle.0.shards() {
            handle.tell(shard, MasterMail::term(term.clone()));
        }
        leader_discovery.learn(&term.masters);
        let _ = self.update_access_files(&term.masters);
    }

    /// Reads the registry, and registers this master there if that is due.
    fn read_snapshot(&mut self) -> Option<RegistrySnapshot> {
        let outcome = self.registry.read_snapshot().and_then(|mut view| -> Result<_, EtcdError> {
            if view.is_cluster_of(&self.member) {
                self.registry.register(&self.member, &self.addresses, &mut view)?;
                if view.epoch > Some(self.member.epoch) {
                    self.member.epoch = view.epoch.unwrap_or_default();
                    self.member
                        .write(&self.config.state_dir)
                        .unwrap_or_else(|error| tracing::warn!("can't write {error}"));
                }
            }
            Ok(view)
        });
        let meter = ElectionMeter::get();
        meter.reaches_etcd.set(outcome.is_ok().into());
        meter.epoch.set(self.member.epoch.into());
        self.registry.log_outcome(outcome)
    }

    /// Writes the access files. They lead to no Unix socket, since the master on this host may not be the one to talk to.
    fn update_access_files(&mut self, masters: &Masters) -> Result<(), ServeError> {
        let standbys = masters.standbys.iter().flat_map(|it| &it.addresses);
        let addresses = Vec::from_iter(masters.leader.iter().chain(standbys).cloned());
        if self.listed.as_ref() != Some(&addresses) {
            let access = Access {
                masters: addresses.clone(),
                local_uid: None,
                ..self.listen_addresses.access.clone()
            };
            match write_access_files(&self.config.state_dir, &access, &self.secrets.tokens) {
                // A full disk must not cost the cluster a master that serves.
                Err(error) if self.listed.is_some() => tracing::warn!("can't write {error}"),
                other => other?,
            }
            if self.listed.replace(addresses).is_none() {
                let ListenAddresses { listen, http, gateway, .. } = &self.listen_addresses;
                let gateway_port = gateway.as_ref().map_or(0, |it| it.address.port());
                self.host.on_registered(&access.masters, [listen.port(), http.port(), gateway_port]);
            }
        }
        Ok(())
    }
}
