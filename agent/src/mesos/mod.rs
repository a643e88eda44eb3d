//! Runs the tasks and executors of Mesos frameworks, in their bulk leases, on the agent's first shard. They go on
//! without a master, and the next one learns of them from here.

mod census;
mod door;
mod executor;
mod executors;
pub mod fetcher;
mod orders;
mod processes;
mod tasks;

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use http::Request;
use kaon_mesos::State;
use kaon_mesos::notes::{self, CALL_BYTES, Note, Unpacker};
use kaon_runtime::{ConnId, Io, LinkError, Sender};
use kaon_schema::message::{Allot, Join, TaskEnvironment, Tunnel};
use kaon_schema::{ClaimId, Message, Resources};

use self::census::{Census, View};
pub use self::door::Peer;
use self::executors::Executors;
pub(crate) use self::processes::is_own;
use self::processes::{Ending, Event, Processes};
use self::tasks::Tasks;
use crate::allotments::Allotments;
use crate::collector::Sighting;
use crate::ledger::Ledger;
use crate::shard::Mail;

/// What may wait for the master before no more is sent, and how soon that is then looked at again.
const BACKLOG_BYTES: usize = 64 << 20;
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);

/// What tasks and executors share during a turn.
struct Scene<'a> {
    tasks: &'a mut Tasks,
    processes: &'a mut Processes,
    allotments: &'a mut Allotments,
    /// In seconds since 1970.
    time: f64,
}

pub(crate) struct Host {
    tasks: Tasks,
    processes: Processes,
    executors: Executors,
    census: Census,
    /// The connection to the master's first shard.
    gateway: Option<(ConnId, Unpacker)>,
    disk_mib: u64,
    /// What revocable leases had when the gateway was last told that it is too much.
    pressed: Option<[Resources; 2]>,
    /// An instant, and the same in seconds since 1970.
    clock: (Instant, f64),
}

impl Host {
    pub fn new(join: &Join, disk_mib: u64, shard: Sender<Mail>) -> Self {
        Self {
            tasks: Tasks::new(notes::agent_id(&join.name, join.incarnation)),
            processes: Processes::default(),
            executors: Executors::new(join.name.clone(), shard),
            census: Census::default(),
            gateway: None,
            disk_mib,
            pressed: None,
            clock: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.processes.is_empty()
    }

    /// Begins a connection with all that it has.
    pub fn on_gateway(&mut self, conn: ConnId, ledger: &Ledger, io: &mut Io) {
        let executors = self.executors.all.values();
        let frameworks = self
            .tasks
            .all
            .values()
            .map(|task| &task.framework)
            .chain(executors.clone().map(|it| &it.framework));
        let frameworks = BTreeMap::from_iter(frameworks.map(|it| (&it.key, it)))
            .into_values()
            .cloned()
            .map(Note::Framework);
        self.tasks.notes = frameworks
            .chain(executors.map(|it| Note::Executor(it.framework.key.clone(), it.facts.clone())))
            .collect();
        self.tasks.tell_all();
        self.tasks.notes.push_back(Note::Ready { disk: self.disk_mib });
        self.tasks.notes.extend(ledger.bulk.idle_leases().map(|(claim, more)| leased(claim, more)));
        (self.gateway, self.pressed) = (Some((conn, Unpacker::default())), None);
        self.flush(io);
    }

    /// When a stay ends.
    pub fn on_gateway_lost(&mut self) {
        self.gateway = None;
    }

    /// Its tasks end as lost with their agent.
    pub fn leave(&mut self) {
        self.gateway = None;
        self.processes.end_all();
    }

    /// The ledger has booked it.
    pub fn on_allot(&mut self, Allot { claim, more, .. }: &Allot) {
        self.tasks.notes.extend((*more != Resources::NONE).then(|| leased(*claim, *more)));
    }

    pub fn on_tunnel(
        &mut self,
        conn: ConnId,
        tunnel: Tunnel,
        ledger: &mut Ledger,
        now: Instant,
    ) -> Result<(), LinkError> {
        let Some((_, unpacker)) = self.gateway.as_mut().filter(|(gateway, _)| *gateway == conn) else {
            return Ok(());
        };
        let orders = unpacker.take(tunnel).map_err(LinkError::Dropped)?;
        let (executors, mut scene) = self.scene(ledger, now);
        orders.into_iter().for_each(|order| orders::carry_out(order, executors, now, &mut scene));
        Ok(())
    }

    /// Takes a launcher's message if it is about one of its processes, and otherwise gives it back.
    pub fn on_launcher_message(
        &mut self,
        message: Message,
        ledger: &mut Ledger,
        io: &mut Io,
    ) -> Option<Message> {
        let Self { tasks, processes, executors, census, .. } = self;
        match &message {
            Message::Watch(watch) => census.on_watch(watch.lease, View { tasks, processes, executors }),
            Message::Unwatch(unwatch) => census.on_unwatch(unwatch.lease),
            _ => {}
        }
        let Some(lease) = processes::lease_of(&message) else { return Some(message) };
        let event = self.processes.on_launcher_message(lease, message, io.now())?;
        self.on_event(event, ledger, io);
        None
    }

    /// For the provisioner's answer, on its way to the launcher.
    pub fn on_task_environment(&mut self, task_environment: &TaskEnvironment) {
        self.census.on_task_environment(task_environment, &self.processes);
    }

    /// They must reach the collector behind what the launcher has said in this turn.
    pub fn take_sightings(&mut self) -> Vec<Sighting> {
        std::mem::take(&mut self.census.sightings)
    }

    pub fn on_launcher_lost(&mut self, ledger: &mut Ledger, io: &mut Io) {
        self.census.on_launcher_lost();
        self.processes.on_launcher_lost().into_iter().for_each(|event| self.on_event(event, ledger, io));
    }

    pub fn on_connected(&mut self, conn: ConnId, peer: Peer) {
        self.executors.on_connected(conn, peer);
    }

    /// How large a request's body may be, if it can be an executor's.
    pub fn admit(&self, conn: ConnId) -> Option<usize> {
        self.executors.admits(conn).then_some(CALL_BYTES)
    }

    pub fn on_request(&mut self, conn: ConnId, request: &Request<Vec<u8>>, ledger: &mut Ledger, io: &mut Io) {
        let (executors, mut scene) = self.scene(ledger, io.now());
        executors.on_request(conn, request, io, &mut scene);
    }

    /// Returns whether it was a connection to the executor API.
    pub fn on_closed(&mut self, conn: ConnId, now: Instant) -> bool {
        self.executors.on_closed(conn, now)
    }

    /// Says when it next needs a turn. Without a launcher, what is for that waits.
    pub fn end_turn(
        &mut self,
        launcher: Option<ConnId>,
        ledger: &mut Ledger,
        io: &mut Io,
    ) -> Option<Instant> {
        let (spare, held) = ledger.bulk_shortage().unzip();
        spare.into_iter().for_each(|spare| self.processes.evict(spare, io.now()));
        let is_news = std::mem::replace(&mut self.pressed, held) != held;
        self.tasks
            .notes
            .extend(held.filter(|[idle, _]| is_news && *idle != Resources::NONE).map(|_| Note::Pressed));
        let (executors, mut scene) = self.scene(ledger, io.now());
        let (executors_due, processes_due) = (executors.step(io, &mut scene), self.processes.step(io.now()));
        if let Some(launcher) = launcher {
            self.processes.for_launcher.drain(..).for_each(|message| io.send(launcher, message));
        }
        let Self { tasks, processes, executors, census, gateway, .. } = self;
        let census_due =
            census.step(View { tasks, processes, executors }, ledger, gateway.is_some(), io.now());
        [executors_due, processes_due, census_due, self.flush(io)].into_iter().flatten().min()
    }

    fn flush(&mut self, io: &mut Io) -> Option<Instant> {
        let (Some((conn, _)), notes) = (&self.gateway, &mut self.tasks.notes) else {
            self.tasks.notes.clear();
            return None;
        };
        while !notes.is_empty() && io.backlog(*conn) < BACKLOG_BYTES {
            notes::pack(notes).into_iter().for_each(|tunnel| io.send(*conn, tunnel));
        }
        (!notes.is_empty()).then(|| io.now() + BACKLOG_PAUSE)
    }

    fn on_event(&mut self, event: Event, ledger: &mut Ledger, io: &mut Io) {
        let (executors, mut scene) = self.scene(ledger, io.now());
        let (owner, ending) = match event {
            Event::Started(owner, started) if owner.is_executor => {
                return executors.on_started(&owner.framework, &owner.id, started, io, &mut scene);
            }
            Event::Ended(owner, ending) if owner.is_executor => {
                return executors.on_ended(&owner.framework, &owner.id, ending, io.now());
            }
            Event::Started(owner, _) => (owner, Ending::plain(State::Running)),
            Event::Ended(owner, ending) => (owner, ending),
        };
        scene.tasks.report(&owner.framework, &owner.id, &ending, scene.time, scene.allotments);
    }

    fn scene<'a>(&'a mut self, ledger: &'a mut Ledger, now: Instant) -> (&'a mut Executors, Scene<'a>) {
        let time = self.clock.1 + now.saturating_duration_since(self.clock.0).as_secs_f64();
        let (tasks, processes, allotments) = (&mut self.tasks, &mut self.processes, &mut ledger.bulk);
        (&mut self.executors, Scene { tasks, processes, allotments, time })
    }
}

fn leased(claim: ClaimId, more: Resources) -> Note {
    Note::Leased { claim: claim.0, more: more.into() }
}
