//! What the targets share: a network that loses all that is sent, and a master that is stepped by hand.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use kaon_master::store::{MemorySegmentStore, MemoryStore};
use kaon_master::{MasterMail, MasterSettings, Parts, Tokens, UserPolicy};
use kaon_runtime::{ConnId, HttpAnswer, LinkError, Network, NewConnection, Sender, Shard, ShardSenders};
use kaon_schema::message::*;
use kaon_schema::{
    Amount, Chunk, ClaimId, Inbox, JobId, LeaseId, Message, MilliCpus, Named, Policy, Range, Report,
    Resources, Supervision, Template, VERSION, Word, limits,
};

pub const CPU: Resources = Resources::new(MilliCpus(1000), 0);
/// The first lease and the first claim of epoch 1.
pub const LEASE: LeaseId = LeaseId(1 << 44);
pub const CLAIM: ClaimId = ClaimId((1 << 44) + 1);

fn account() -> Account {
    Account { user: "admin".into(), is_admin: true, ..Account::default() }
}

pub struct Void {
    pub now: Instant,
    open: BTreeSet<ConnId>,
    closed: Vec<(ConnId, LinkError)>,
}

impl Default for Void {
    fn default() -> Self {
        Self { now: Instant::now(), open: BTreeSet::new(), closed: Vec::new() }
    }
}

impl Network for Void {
    fn answer(&mut self, _: ConnId, _: HttpAnswer) {}

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn adopt(&mut self, arrival: NewConnection) -> ConnId {
        let conn = arrival.open();
        self.open.insert(conn);
        conn
    }

    fn trust(&mut self, _: ConnId) {}

    fn send_message(&mut self, _: ConnId, message: Message) {
        assert!(kaon_schema::encode(&message).len() <= limits::FRAME_BYTES);
    }

    fn forward(&mut self, _: ConnId, _: &[u8]) {}

    fn close(&mut self, conn: ConnId, cause: LinkError) {
        self.closed.extend(self.open.remove(&conn).then_some((conn, cause)));
    }
}

impl Void {
    /// One turn, with a message if its connection is open.
    pub fn turn<S: Shard>(
        &mut self,
        shard: &mut S,
        mailbox: &Receiver<Vec<S::Mail>>,
        message: Option<(ConnId, Message)>,
    ) {
        self.now += Duration::from_millis(20);
        mailbox.try_iter().flatten().for_each(|mail| shard.on_mail(mail, self));
        if let Some((conn, message)) = message.filter(|(conn, _)| self.open.contains(conn)) {
            let frame = kaon_schema::encode(&message);
            shard.on_message(conn, message, &frame, self).unwrap_or_else(|cause| self.close(conn, cause));
        }
        std::mem::take(&mut self.closed)
            .into_iter()
            .for_each(|(conn, cause)| shard.on_closed(conn, "", cause, self));
        shard.end_turn(self);
    }
}

/// Reads fuzz bytes as a list of messages, each with a number. Most are [`samples`] with some bytes changed, since
/// random bytes seldom verify.
pub fn messages(mut bytes: &[u8]) -> Vec<(u8, Message)> {
    let (samples, mut messages) = (samples(), Vec::new());
    while let Some(&[number, sample, changes]) = bytes.split_off(..3) {
        let mut frame = kaon_schema::encode(&samples[usize::from(sample) % samples.len()]);
        for &[at, byte] in bytes.split_off(..2 * usize::from(changes % 8)).unwrap_or_default().as_chunks().0 {
            let at = usize::from(at) % frame.len();
            frame[at] = byte;
        }
        let mut inbox = Inbox::default();
        inbox.extend(&frame);
        let frame = inbox.next_frame(limits::FRAME_BYTES).ok().flatten();
        messages
            .extend(frame.and_then(|frame| kaon_schema::decode(frame).ok()).map(|message| (number, message)));
    }
    messages
}

/// Messages that make sense to a new master or agent. Numbers are 1, since a 0 is not on the wire to be changed.
pub fn samples() -> Vec<Message> {
    let (job, lease, claim, one) = (JobId(1), LEASE, CLAIM, Some(1));
    let template = |executor| {
        Arc::new(Template {
            argv: vec![Word::literal("x")],
            timeout_us: Some(99_999),
            executor,
            ..Template::default()
        })
    };
    let policy = Policy {
        needs: CPU,
        retries: 1,
        max_failures: Some(3),
        max_running: Some(3),
        priority: 1,
        ..Policy::default()
    };
    let submit = |streamed, is_detached: bool| {
        let (ranges, detach) =
            (vec![Range { first: 1, step: 1, count: 5 }], is_detached.then(Detach::default));
        Submit {
            template: template(false),
            policy: policy.clone(),
            ranges,
            streamed,
            horizon: Some(9),
            detach,
            name: "nightly".into(),
            command: "echo a".into(),
            run_key: u64::from(!is_detached),
            resumption: (streamed && !is_detached).then(|| Resumption {
                job,
                issued: 2,
                ..Resumption::default()
            }),
        }
        .into()
    };
    let tasks = vec![Task { index: 1, attempt: 1, input: b"a".into(), slot: 0 }];
    let report = Report {
        index: 1,
        attempt: 1,
        exit_code: Some(1),
        run_us: 1,
        queued_us: 1,
        stdout: b"a".into(),
        stdout_offset: 1,
        ..Report::default()
    };
    let chunk = Chunk { index: 1, attempt: 1, bytes: b"a".into(), offset: 1, ..Chunk::default() };
    let control = |verb| {
        Control {
            job,
            verb,
            round: 0,
            mem_bytes: one,
            timeout_us: one,
            max_failures: one,
            ..Control::default()
        }
        .into()
    };
    let resize = |direct, slots| {
        Resize {
            lease,
            epoch: 1,
            incarnation: 1,
            holder: 0,
            claim,
            slot: CPU,
            slots,
            direct,
            account: Some(account()),
            ..Resize::default()
        }
        .into()
    };
    let mut all: Vec<Message> = vec![
        Join {
            name: "a".into(),
            identity: 1,
            incarnation: 1,
            resources: CPU * 2,
            has_past: true,
            ..Join::default()
        }
        .into(),
        Vacant {
            resources: CPU * 2,
            holdings: vec![Holding { user: "admin".into(), class: Class::Batch, resources: CPU }],
            leases: vec![FormerLease { lease, slot: CPU, slots: 1, ..FormerLease::default() }],
        }
        .into(),
        Lend { slots: 1, ..Lend::default() }.into(),
        Credential { user: "admin".into(), agent: "a".into(), lease, ..Credential::default() }.into(),
        Inputs { job, inputs: vec![Input { bytes: b"a".into(), ..Input::default() }; 3], last: true }.into(),
        Leased { lease, claim, slots: 2 }.into(),
        Freed { lease, slots: 1 }.into(),
        Returned { lease, claim, indexes: vec![1] }.into(),
        SurvivingTasks { lease, job, tasks: tasks.clone(), last: true, run_key: 0 }.into(),
        SurvivingTasks { lease, job, tasks: tasks.clone(), last: false, run_key: 1 }.into(),
        Copies { version: 1, is_standby: true, ..Copies::default() }.into(),
        Delivered { run_key: 1, lease, frames: 1, is_last: false }.into(),
        Checkpoint {
            job,
            tasks: vec![TaskRecord { index: 1, attempt: 2, lease, ..TaskRecord::default() }],
            epoch: 0,
            last: true,
        }
        .into(),
        Credit { job, bytes: 1, horizon: one }.into(),
        Cancel { job }.into(),
        OpenClaim { slot: CPU, priority: 1, preemptible: true, ..OpenClaim::default() }.into(),
        Demand { claim, slots: 1, avoid: vec![1] }.into(),
        Release { claim, lease, keep: 1 }.into(),
        CloseClaim { claim }.into(),
        Installed { lease, shard: 1, secret: "a".into() }.into(),
        AskJob { job, name: "a".into(), wait_us: 1, version: one, is_anyones: true }.into(),
        ListJobs { after: job, graph: job, ..ListJobs::default() }.into(),
        ListJobs { newest_first: true, limit: 1, search: "a".into(), ..ListJobs::default() }.into(),
        Control { job, verb: Verb::CancelTasks, indexes: vec![1], ..Control::default() }.into(),
        AskWork { limit: 1, agent: "a".into(), ..AskWork::default() }.into(),
        CancelWork { ids: vec![job.0], started_by_us: u64::MAX }.into(),
        Progress { running: 1, waiting: 1, ..Progress::default() }.into(),
        AskUsage { since_us: one, ..AskUsage::default() }.into(),
        AskCaller {}.into(),
        RemoveAgent { name: "a".into() }.into(),
        ReadResults { job, cursor: Cursor { result: 1, rest: 1 }, index: None, most_rest: one }.into(),
        ReadResults { job, cursor: Cursor::default(), index: one, most_rest: None }.into(),
        ReadOutput { job, index: 1, attempt: 1, offset: 1, ..ReadOutput::default() }.into(),
        Reconcile { job, indexes: vec![1], next_job: job, next_position: 1 }.into(),
        Reconcile { job: JobId(0), indexes: Vec::new(), next_job: job, next_position: 1 }.into(),
        Tasks { lease, claim, tasks }.into(),
        TakeBack { lease, count: 1 }.into(),
        Kill { lease, gently: true, index: one }.into(),
        Window { lease, bytes: 1 }.into(),
        Stored { count: 1 }.into(),
        Piece { lease, executor: 1, index: 1, offset: 1, total: one, bytes: b"a".into() }.into(),
        Assign { lease, job, template: template(true), takes_rings: true, ..Assign::default() }.into(),
        OpenSession { resume_secret: "r".repeat(32), store_secret: "s".repeat(32) }.into(),
        Received { frames: 1, is_last: false }.into(),
        KillCall { lease, index: 1 }.into(),
        FreeValues { keys: vec![1] }.into(),
        Nested { lease, executor: 1, body: b"a".into() }.into(),
        Ready { takes_rings: true }.into(),
        Wake {}.into(),
        Paused {}.into(),
        WantExecutors { lease, count: 1 }.into(),
        Partial { lease, index: 1, value: b"a".into() }.into(),
    ];
    all.extend([Verb::Cancel, Verb::Retry, Verb::Forget, Verb::ListSent].map(control));
    let supervision = Supervision {
        name: "a".into(),
        version: 1,
        backoff_us: 99_999,
        longest_backoff_us: 99_999,
        is_app: true,
        ..Supervision::default()
    };
    let service = Arc::new(Template { service: Some(supervision), ..(*template(false)).clone() });
    let run = EndRun { lease, index: 1, attempt: 2, skips_backoff: false };
    let instance = |&state| Instance {
        service: job,
        version: 1,
        lease,
        index: 1,
        state,
        restarts: 1,
        ..Instance::default()
    };
    all.extend(InstanceState::ALL.iter().map(|state| Instances { instances: vec![instance(state)] }.into()));
    all.extend(ServiceVerb::ALL.iter().map(|&verb| {
        ControlService { name: "a".into(), verb, instances: 1, version: 1, runs: vec![run.clone()] }.into()
    }));
    let with_gpu = Resources { named: Named::new([("gpu".parse().unwrap(), 1)]).unwrap(), ..CPU };
    // Every connection is the admin's, so only that user's quota and account bear on any claim.
    for (name, role, fingerprint) in
        [("a", Role::User, "1".repeat(64)), ("admin", Role::Admin, String::new())]
    {
        let quota = vec![Amount { name: "cpus".into(), count: 1000 }];
        let user = UserInfo { unix_user: "a".into(), weight: 2, quota, ..UserInfo::new(name, role) };
        all.push(PutUser { user, is_new: !fingerprint.is_empty(), fingerprint }.into());
    }
    for recall in [Recall::Evict, Recall::Revoke] {
        let account = Some(Account { user: "a".into(), unix_user: "a".into(), ..account() });
        let order =
            Resize { lease, epoch: 1, incarnation: 1, claim, slot: CPU, slots: 1, ..Resize::default() };
        all.push(Resize { account, recall, ..order }.into());
    }
    all.extend::<[Message; _]>([
        ApplyService {
            template: service.clone(),
            needs: CPU,
            instances: Some(2),
            stops_first: true,
            one_per_agent: true,
            ..ApplyService::default()
        }
        .into(),
        PlanService {
            apply: ApplyService { template: service.clone(), needs: CPU, ..ApplyService::default() },
        }
        .into(),
        run.into(),
        Assign {
            lease,
            job,
            template: service,
            durable: false,
            takes_rings: false,
            is_actor: true,
            run_key: 0,
        }
        .into(),
        Resize {
            lease,
            epoch: 1,
            incarnation: 1,
            claim,
            slot: CPU,
            slots: 2,
            class: Class::Service,
            account: Some(account()),
            ..Resize::default()
        }
        .into(),
        AskServices { name: "a".into(), after: "a".into(), ..AskServices::default() }.into(),
        AskServices { name: "a".into(), only_addresses: true, ..AskServices::default() }.into(),
        ReadLog { service: job, agent: "a".into(), index: 1, offset: 1, ticket: 1, ..ReadLog::default() }
            .into(),
        Exec {
            job,
            agent: "a".into(),
            start: Some(ExecStart { command: b"ls\0".to_vec(), term: String::new() }),
            ..Exec::default()
        }
        .into(),
        ExecState { ticket: 1, stdout: vec![1], ..ExecState::default() }.into(),
        AskTaskUsage { agent: "a".into(), job, ticket: 1 }.into(),
        TaskUsages { tasks: vec![TaskUsage::default()], ticket: 1 }.into(),
        LogPiece { offset: 1, ticket: 1, ..LogPiece::default() }.into(),
        Slack { unused: CPU, withheld: CPU, used_in_bulk: CPU }.into(),
        OpenClaim { slot: CPU, revocable: true, ..OpenClaim::default() }.into(),
        Explain { job }.into(),
        StreamCredit { job, claim, lease, stream: 1, limit: 2, ..StreamCredit::default() }.into(),
        StreamData { job, lease, stream: 1, bytes: b"a".into(), last: true, ..StreamData::default() }.into(),
        ReadReturned { job, index: 1, offset: 1 }.into(),
        ResizeBulk {
            epoch: 1,
            incarnation: 1,
            claim,
            account: account(),
            more: CPU,
            ..ResizeBulk::default()
        }
        .into(),
        ResizeBulk { epoch: 1, incarnation: 1, claim, less: CPU, ..ResizeBulk::default() }.into(),
        Tunnel {
            bytes: br#"[{"Shutdown":{"framework":["a",{"value":"f"}],"executor":{"value":"e"}}}]"#.into(),
            last: true,
        }
        .into(),
        AskUsers { after: "a".into() }.into(),
        RevokeUser { name: "a".into() }.into(),
        Readers { added: vec!["a".into()], removed: vec!["b".into()] }.into(),
        Masters { epoch: 1, standbys: vec![Endpoint::default()], ..Masters::default() }.into(),
        OpenClaim { slot: with_gpu, ..OpenClaim::default() }.into(),
        Join {
            name: "b".into(),
            identity: 1,
            resources: with_gpu * 2,
            can_attach_later: true,
            keeps_runs: true,
            ..Join::default()
        }
        .into(),
    ]);
    for flag in [false, true] {
        all.push(Retire { is_last: flag, is_stopping: !flag }.into());
        all.push(Drain { agent: "a".into(), lifts: flag }.into());
        all.extend([submit(flag, false), submit(flag, true), resize(flag, 2), resize(flag, 0)]);
        all.push(Reports { lease, claim, reports: vec![report.clone()], durable: flag }.into());
        all.push(Output { lease, claim, chunk: chunk.clone(), durable: flag }.into());
        all.push(
            Assign {
                lease,
                job,
                template: template(false),
                durable: flag,
                takes_rings: false,
                is_actor: flag,
                run_key: u64::from(!flag),
            }
            .into(),
        );
    }
    all
}

/// Starts a master on a store, if that opens, and has it hear the messages on four connections.
pub fn serve(
    epoch: u32,
    store: &MemoryStore,
    segment_store: &MemorySegmentStore,
    messages: impl IntoIterator<Item = (u8, Message)>,
) {
    let ((mut sender, mailbox), mut void) = (Sender::to_thread(), Void::default());
    let tokens = Tokens { admin: "a".into(), agent: "b".into() };
    let settings = MasterSettings {
        epoch,
        tokens,
        agent_timeout: Duration::from_secs(1),
        keep_jobs: Duration::MAX,
        keep_output_bytes: 99,
        clock: (void.now, 0),
        is_embedded: false,
        gateway: None,
    };
    let Ok(mut parts) = Parts::new(
        &settings,
        UserPolicy::default(),
        Box::new(store.clone()),
        Box::new(segment_store.clone()),
        ShardSenders::from_iter([sender.clone()]),
    ) else {
        return;
    };
    (0..4).for_each(|conn| sender.send_blocking(MasterMail::connected(NewConnection::new(ConnId(conn)))));
    let hello = |conn| {
        (
            conn,
            Hello { version: VERSION, oldest_version: VERSION, token: "a".into(), follows_masters: false }
                .into(),
        )
    };
    for (number, message) in (0..4).map(hello).chain(messages) {
        void.turn(&mut parts.shards[0], &mailbox, Some((ConnId(u64::from(number % 4)), message)));
        for _ in 0..3 - number / 64 {
            parts.allocator.poll(void.now);
            parts
                .orders
                .try_iter()
                .flatten()
                .filter_map(|order| parts.store_worker.carry_out(order))
                .for_each(|reply| sender.send_blocking(reply.into()));
            void.turn(&mut parts.shards[0], &mailbox, None);
        }
    }
}
