//! Tells a user whose limits would go unenforced, or whose needs no agent meets.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use kaon_client::detached::Jobs;
use kaon_client::{AgentInfo, AgentState, Client, Constraint, Error, Job, JobId, Line};
use kaon_runtime::GREETING_TIMEOUT;
use kaon_schema::Resources;
use kaon_schema::message::Reason;

use crate::failure::Failure;
use crate::sink::{Sink, plain};

/// How many steps of a graph are named as unfit.
const MOST_UNFIT: usize = 8;
const CURE_FOR_UNFIT: &str = "`kaon agents` lists what there is; the job stays queued";

/// What the tasks of a job, or the instances of a service, ask of their agents.
pub struct Ask {
    /// Such as "job 7". One without it is never said to wait.
    pub title: Option<String>,
    pub needs: Resources,
    pub pids: Option<u32>,
    pub on: Vec<Constraint>,
}

impl Ask {
    pub fn of(job: &Job) -> Self {
        Self { title: None, needs: job.needs, pids: job.pids, on: job.on.clone() }
    }

    pub fn titled(self, title: String) -> Self {
        Self { title: Some(title), ..self }
    }

    fn has_limits(&self) -> bool {
        self.needs.mem_bytes > 0 || self.pids.is_some()
    }

    fn may_be_unfit(&self) -> bool {
        self.title.is_some() && (!self.on.is_empty() || !Job::DEFAULT_NEEDS.covers(self.needs))
    }
}

/// Says so if some agent of the cluster would not enforce a job's limits. A job with none costs no request.
pub fn warn_if_lacking(client: &mut Client, ask: &Ask) -> Result<(), Error> {
    if ask.has_limits() {
        let agents = joined(client)?;
        say(unenforced(std::slice::from_ref(ask), &agents, client.is_embedded()));
    }
    Ok(())
}

/// The same for what the master has stored, and also for each that fits no agent.
pub fn warn_afterwards(mut line: &mut Line, asks: &[Ask]) {
    if !asks.iter().any(|ask| ask.has_limits() || ask.may_be_unfit()) {
        return;
    }
    let Some(mut agents) = if_at_hand(&mut line, |line| line.agents()) else { return };
    agents.retain(|agent| agent.state != AgentState::Lost);
    say(unenforced(asks, &agents, false));
    let mut unfit = asks.iter().filter(|ask| ask.may_be_unfit()).filter_map(|ask| unfit(ask, &agents));
    let mut lines = Vec::from_iter(unfit.by_ref().take(MOST_UNFIT));
    lines.extend(unfit.next().map(|_| "more steps wait likewise".into()));
    say((!lines.is_empty()).then(|| format!("{}\n  hint: {CURE_FOR_UNFIT}", lines.join("\n  "))));
}

/// For one job that depends on no other. One that any agent could run is spared the listing of a large cluster.
pub fn warn_of_job(jobs: &mut Jobs, id: JobId, ask: Ask) {
    let ask = ask.titled(format!("job {}", id.0));
    if !ask.may_be_unfit() {
        let waiting = if_at_hand(jobs, |jobs| jobs.status(id)).filter(|it| it.ended_us.is_none());
        let note = waiting.map(|info| info.note).filter(|note| !note.is_empty());
        say(note.map(|note| format!("job {} waits: {}", id.0, plain(&note))));
    }
    warn_afterwards(jobs, &[ask]);
}

/// What was asked for is done by now. So a failure is no matter, and a master that has gone is not waited for.
fn if_at_hand<C: DerefMut<Target = Line>, T>(
    client: &mut C,
    ask: impl FnOnce(&mut C) -> Result<T, Error>,
) -> Option<T> {
    let patience = client.patience();
    client.set_patience(Duration::ZERO);
    let answer = ask(client).ok();
    client.set_patience(patience);
    answer
}

fn say(warning: Option<String>) {
    let _ = warning.map(|words| Sink::with(|sink| sink.say(&words)));
}

fn unenforced(asks: &[Ask], agents: &[AgentInfo], is_embedded: bool) -> Option<String> {
    let has_mem = asks.iter().any(|ask| ask.needs.mem_bytes > 0);
    let flags = match (has_mem, asks.iter().any(|ask| ask.pids.is_some())) {
        (false, false) => return None,
        (true, false) => "--mem is",
        (false, true) => "--pids is",
        (true, true) => "--mem and --pids are",
    };
    let is_used = |agent: &AgentInfo| asks.iter().any(|ask| ask.has_limits() && agent.meets(&ask.on));
    let lacks = |agent: &&AgentInfo| {
        agent.state == AgentState::Up && !agent.isolation.unwrap_or_default().limits && is_used(agent)
    };
    let place = match &Vec::from_iter(agents.iter().filter(lacks))[..] {
        [] => return None,
        _ if is_embedded => "here, for lack of cgroups".into(),
        [agent] => format!("on {}, which has no cgroups", agent.name),
        [agent, others @ ..] => format!("on {} and {} more, which have no cgroups", agent.name, others.len()),
    };
    let cure = "kaon has them when it runs as root, or in a delegated cgroup";
    Some(format!("{flags} not enforced {place}\n  hint: {cure}"))
}

fn unfit(Ask { title, needs, on, .. }: &Ask, agents: &[AgentInfo]) -> Option<String> {
    let fits = |it: &AgentInfo| it.state == AgentState::Up && it.resources.covers(*needs) && it.meets(on);
    let title = title.as_ref().filter(|_| !agents.iter().any(fits))?;
    Some(format!("{title} waits: {}", Reason::unfit("task", *needs, on, &Vec::from_iter(agents)).message))
}

/// No other agent will ever join an embedded cluster.
pub fn check_embedded(client: &mut Client, on: &[Constraint]) -> Result<(), Failure> {
    if on.is_empty() || !client.is_embedded() || joined(client)?.iter().any(|agent| agent.meets(on)) {
        return Ok(());
    }
    Err(Failure::usage("the embedded agent doesn't meet --on")
        .hint("it has this host's name, and no label; drop --on, or use a cluster"))
}

/// An embedded cluster answers before its agent has joined.
pub fn joined(client: &mut Client) -> Result<Vec<AgentInfo>, Error> {
    let deadline = Instant::now() + GREETING_TIMEOUT;
    loop {
        let agents = client.agents()?;
        if !agents.is_empty() || !client.is_embedded() || Instant::now() >= deadline {
            return Ok(agents);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
