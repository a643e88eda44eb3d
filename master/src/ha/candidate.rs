//! A master that has a seat: it stands by, campaigns whenever nobody leads, and leads once it has won.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_etcd::Error;
use kaon_runtime::{Access, LeaderDiscovery, Mailbox, Sender, ShardThread, StartError};
use kaon_schema::message::Masters;

use super::board::{Board, Notice, View};
use super::compactor::Compactor;
use super::keys::EtcdKeys;
use super::lease::Lease;
use super::space::Space;
use super::standby::{self, News, Standby};
use super::{Ending, EtcdConfig, Host, TICK, Term};
use crate::daemon::ports::{Ports, Switch, Whereabouts};
use crate::daemon::serve::write_access_files;
use crate::daemon::state_dir::{Seat, Secrets};
use crate::metrics::ElectionMeter;
use crate::store::FencedStore;
use crate::users::Users;
use crate::{Config, Mail, Master, ServeError, Settings};

/// How often a standby reads who has a token.
const USERS_TICK: Duration = Duration::from_secs(5);

pub(super) struct Candidate<'a> {
    config: &'a Config,
    etcd: &'a EtcdConfig,
    host: &'a mut dyn Host,
    board: Board,
    lease: Lease,
    secrets: Secrets,
    seat: Seat,
    whereabouts: Whereabouts,
    notice: Notice,
    switch: Switch,
    standby: Sender<standby::Mail>,
    /// The addresses in its access files.
    listed: Option<Vec<String>>,
}

impl<'a> Candidate<'a> {
    /// Opens its ports.
    pub fn new(
        config: &'a Config,
        etcd: &'a EtcdConfig,
        host: &'a mut dyn Host,
        board: Board,
        (secrets, seat): (Secrets, Seat),
    ) -> Result<Self, ServeError> {
        let (ports, whereabouts) = Ports::bind(config, &secrets)?;
        let (standby, mailbox) = Mailbox::new().map_err(StartError::Thread)?;
        let certificate = (!config.http_insecure).then(|| secrets.tls.certificate.clone());
        ShardThread::spawn("standby".into(), None, mailbox, Standby::new(standby.clone(), certificate))?
            .started()?;
        let switch = Switch::with_standby(standby.clone());
        ports.open(&switch)?;
        let (notice, lease) = (Notice::of(&whereabouts), Lease::keep(etcd, etcd.lease)?);
        Ok(Self {
            config,
            etcd,
            host,
            board,
            lease,
            secrets,
            seat,
            whereabouts,
            notice,
            switch,
            standby,
            listed: None,
        })
    }

    pub fn serve(mut self) -> Result<Ending, ServeError> {
        let ending = self.stand_by().and_then(|outcome| match outcome {
            ControlFlow::Continue(view) => self.lead(view),
            ControlFlow::Break(ending) => Ok(ending),
        });
        // The next then needn't wait for it to run out. A deposed leader's has, and its shards must not go on meanwhile.
        if !matches!(ending, Ok(Ending::Deposed)) {
            self.lease.give_up(&mut self.board);
        }
        ending
    }

    /// Goes on with the view in which it has won.
    fn stand_by(&mut self) -> Result<ControlFlow<Ending, View>, ServeError> {
        let (mut users_due, mut rows) = (Instant::now(), FencedStore::new(EtcdKeys::new(self.etcd)?, 0));
        let mut last_news = None;
        while !self.host.is_stopping() {
            let Some(view) = self.look() else {
                std::thread::sleep(TICK);
                continue;
            };
            if !view.is_of(&self.seat) {
                return Ok(ControlFlow::Break(Ending::Deposed));
            }
            if users_due <= Instant::now() {
                // Where they can't be read, the last that could stay.
                let users = crate::store::users(&mut rows).ok().or(last_news.is_none().then(Vec::new));
                if let Some(users) = users.map(|users| Users::new(&self.secrets.tokens, users)) {
                    self.standby.send_blocking(standby::Mail::Users(users));
                }
                users_due = Instant::now() + USERS_TICK;
            }
            let (news, own) = (News::new(&view, &self.notice), self.lease.id());
            if view.leader.as_ref().is_some_and(|&(_, lease)| Some(lease) == own) {
                self.list(&news.masters)?;
                self.standby.send_blocking(standby::Mail::News(news));
                return Ok(ControlFlow::Continue(view));
            }
            if last_news.replace(news.clone()).as_ref() != Some(&news) {
                self.standby.send_blocking(standby::Mail::News(news.clone()));
                self.list(&news.masters)?;
                let Whereabouts { listen, http, .. } = self.whereabouts;
                tracing::info!(%listen, %http, "master stands by, and {} leads", news.leader());
            }
            let campaign =
                own.filter(|_| view.leader.is_none()).map(|it| self.board.campaign(&self.seat, it, &view));
            if campaign.and_then(|outcome| self.board.note(outcome)).is_none() {
                std::thread::sleep(TICK);
            }
        }
        Ok(ControlFlow::Break(Ending::Stopped))
    }

    fn lead(&mut self, mut view: View) -> Result<Ending, ServeError> {
        let epoch = view.epoch.unwrap_or_default();
        let space = Space::new(self.etcd.quota_bytes);
        let Some(master) = self.start(epoch, &space)? else { return Ok(Ending::Deposed) };
        // Its lookouts tell it of a successor even while it can't reach etcd.
        let (leader_discovery, _compactor) =
            (LeaderDiscovery::default(), Compactor::start(self.etcd, space.clone())?);
        leader_discovery.show(&self.secrets.tls.certificate, &self.secrets.tokens.agent);
        let mut term = self.term(&view, &space);
        self.publish(&term, &master, &leader_discovery);
        self.switch.turn_to(master.entrance(), self.config);
        self.standby.send_blocking(standby::Mail::Retire(term.masters.clone()));
        self.host.on_elected(&self.whereabouts.access.endpoint())?;
        ElectionMeter::get().leads.set(1);
        self.config.announce(epoch, &self.whereabouts);
        while !self.host.is_stopping() {
            let is_current = self.look().map(|newer| view = newer).is_some();
            if view.epoch != Some(epoch)
                || !view.is_of(&self.seat)
                || leader_discovery.epoch() > epoch
                || master.is_deposed()
            {
                tracing::warn!(epoch, "another master has taken over");
                return Ok(Ending::Deposed);
            }
            if is_current {
                // Its lease ran out, and nobody has taken over.
                let vacancy = self.lease.id().filter(|_| view.leader.is_none());
                vacancy
                    .map(|lease| self.board.reclaim(&self.seat, lease, epoch))
                    .and_then(|it| self.board.note(it));
            }
            let last = std::mem::replace(&mut term, self.term(&view, &space));
            if last != term {
                self.publish(&term, &master, &leader_discovery);
            }
            if last.masters.standbys != term.masters.standbys {
                let others = Vec::from_iter(term.masters.standbys.iter().map(|it| &*it.addresses[0]));
                tracing::info!("the other masters are at [{}]", others.join(", "));
            }
            std::thread::sleep(TICK);
        }
        master.stop();
        Ok(Ending::Stopped)
    }

    /// There is none if etcd went away meanwhile, or another took over.
    fn start(&mut self, epoch: u32, space: &Space) -> Result<Option<Master>, ServeError> {
        let [mut keys, mut segment_store_keys] = [EtcdKeys::new(self.etcd)?, EtcdKeys::new(self.etcd)?];
        (keys.space, segment_store_keys.space) = (Some(space.clone()), Some(space.clone()));
        let mut store = FencedStore::new(keys, epoch);
        let segment_store = store.segment_store(segment_store_keys);
        let settings = Settings {
            keep_output_bytes: self.config.keep_output_bytes.min(self.etcd.most_output_bytes()),
            ..self.config.settings(epoch, &self.secrets.tokens, &self.whereabouts)
        };
        match store
            .settle()
            .map_err(ServeError::from)
            .and_then(|()| self.config.start(settings, store, segment_store))
        {
            Err(ServeError::Store(error)) if error.is_passing => {
                tracing::warn!("can't take over: {error}");
                self.lease.give_up(&mut self.board);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// It is sure only of a lease that its key was seen to have.
    fn term(&self, view: &View, space: &Space) -> Arc<Term> {
        let masters = Masters {
            is_leader: true,
            trouble: self.board.trouble().or(space.shortage()).unwrap_or_default(),
            ..view.masters(Some(&self.seat.id))
        };
        let sure_until = self.lease.sure_until(view.leader.as_ref().map(|&(_, lease)| lease));
        Arc::new(Term { masters, sure_until, shortage: space.shortage() })
    }

    fn publish(&mut self, term: &Arc<Term>, master: &Master, leader_discovery: &LeaderDiscovery) {
        let entrance = &master.entrance;
        (0..entrance.0.shards()).for_each(|shard| entrance.tell(shard, Mail::term(term.clone())));
        leader_discovery.learn(&term.masters);
        let _ = self.list(&term.masters);
    }

    /// With its own notice on the board.
    fn look(&mut self) -> Option<View> {
        let outcome = self.board.look().and_then(|mut view| -> Result<_, Error> {
            if view.is_of(&self.seat) {
                self.board.post(&self.seat, &self.notice, &mut view)?;
                if view.epoch > Some(self.seat.epoch) {
                    self.seat.epoch = view.epoch.unwrap_or_default();
                    self.seat
                        .write(&self.config.state_dir)
                        .unwrap_or_else(|error| tracing::warn!("can't write {error}"));
                }
            }
            Ok(view)
        });
        let meter = ElectionMeter::get();
        meter.reaches_etcd.set(outcome.is_ok().into());
        meter.epoch.set(self.seat.epoch.into());
        self.board.note(outcome)
    }

    /// The files lead to no Unix socket, since the master on this host may not be the one to talk to.
    fn list(&mut self, masters: &Masters) -> Result<(), ServeError> {
        let standbys = masters.standbys.iter().flat_map(|it| &it.addresses);
        let addresses = Vec::from_iter(masters.leader.iter().chain(standbys).cloned());
        if self.listed.as_ref() != Some(&addresses) {
            let access =
                Access { masters: addresses.clone(), local_uid: None, ..self.whereabouts.access.clone() };
            match write_access_files(&self.config.state_dir, &access, &self.secrets.tokens) {
                // A full disk must not cost the cluster a master that serves.
                Err(error) if self.listed.is_some() => tracing::warn!("can't write {error}"),
                other => other?,
            }
            if self.listed.replace(addresses).is_none() {
                let Whereabouts { listen, http, mesos, .. } = &self.whereabouts;
                let mesos = mesos.as_ref().map_or(0, |it| it.address.port());
                self.host.on_seated(&access.masters, [listen.port(), http.port(), mesos]);
            }
        }
        Ok(())
    }
}
