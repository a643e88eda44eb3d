//! Carries out what the gateway orders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_mesos::executor::{self, Data, Event};
use kaon_mesos::notes::{Facts, Key, Launch, Note, Order};
use kaon_mesos::{ExecutorInfo, Id, Parsed, Process, Reason, State, TaskInfo};
use kaon_schema::ClaimId;
use kaon_schema::message::Account;

use super::Scene;
use super::executor::Executor;
use super::executors::Executors;
use super::processes::{Ending, Owner, Start, killed_early};

/// From being asked to end to being killed, as in Mesos: for a command, and for an executor.
const GRACE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(5)];
const LONGEST_GRACE: Duration = Duration::from_secs(86_400);

pub(super) fn carry_out(order: Order, executors: &mut Executors, now: Instant, scene: &mut Scene<'_>) {
    match order {
        Order::Launch(order) => launch(*order, executors, scene),
        Order::Kill { framework, task, grace } => kill(&framework, &task, grace, executors, now, scene),
        Order::Acknowledge { framework, task, uuid } => scene.tasks.acknowledge(framework, task, &uuid),
        Order::Message { framework, executor, data } => {
            executors
                .get(&framework, &executor)
                .into_iter()
                .for_each(|it| it.send(&Event::Message { message: Data { data: &data } }));
        }
        Order::Shutdown { framework, executor } => {
            let Some(executor) = executors.get(&framework, &executor).filter(|it| !it.is_shutting_down)
            else {
                return;
            };
            executor.is_shutting_down = true;
            executor.send(&Event::Shutdown);
            let grace = if executor.has_subscribed { executor.grace } else { Duration::ZERO };
            scene.processes.end(executor.process, None, false, Some(now + grace));
        }
    }
}

/// Whatever goes wrong, the gateway hears of the end of all that it has charged for.
fn launch(order: Launch, executors: &mut Executors, scene: &mut Scene<'_>) {
    let (framework, TaskInfo { name, task_id, executor, .. }) = (order.framework.clone(), &order.task.fields);
    let (key, id, needs) = (&framework.key, task_id.clone(), order.task.fields.needs().unwrap_or_default());
    let facts = Facts::of_task(&id, name, needs, executor.as_ref().map(|it| &it.fields));
    let (executor, starts_executor) = (facts.executor.clone(), order.starts_executor);
    let is_twin = scene.tasks.get(key, &id).is_some();
    let started = match is_twin {
        true => Err(invalid("an earlier task of that id is still ending on its agent")),
        false => start(order, facts, executors, scene),
    };
    let Err(ending) = started else { return };
    if is_twin {
        let update = scene.tasks.make(&framework, &id, executor.as_ref(), &ending, scene.time);
        scene.tasks.notes.push_back(Note::Update(key.clone(), Arc::new(update)));
    } else {
        scene.tasks.report(key, &id, &ending, scene.time, scene.allotments);
    }
    let ended =
        |(executor, serial)| Note::ExecutorEnded { framework: key.clone(), executor, serial, status: -1 };
    scene.tasks.notes.extend(executor.zip(starts_executor).map(ended));
}

fn start(
    order: Launch,
    facts: Facts,
    executors: &mut Executors,
    scene: &mut Scene<'_>,
) -> Result<(), Ending> {
    let (claims, id, needs) = (order.claims.map(ClaimId), facts.id.clone(), facts.needs.clone());
    let ticket = scene.allotments.take(claims, needs.leased());
    let has_ticket = ticket.is_some();
    scene.tasks.add(order.framework.clone(), facts, ticket, scene.time);
    let account = scene.allotments.account(claims).filter(|_| has_ticket).ok_or_else(unleased)?.clone();
    let (Launch { framework, task: Parsed { fields: task, raw }, starts_executor, pinned, .. }, is_executor) =
        (&order, order.task.fields.executor.is_some());
    let (key, grace) =
        (&framework.key, task.grace().unwrap_or(GRACE[usize::from(is_executor)]).min(LONGEST_GRACE));
    let agent = scene.tasks.agent.clone();
    let plan = |id: &Id, needs, mut variables: Vec<String>| {
        let mut process = task.process().map_err(invalid)?;
        process.template.container.iter_mut().for_each(|it| it.pinned.clone_from(pinned));
        variables.extend([
            format!("MESOS_FRAMEWORK_ID={}", key.1),
            format!("MESOS_EXECUTOR_ID={id}"),
            format!("MESOS_SLAVE_ID={agent}"),
            format!("MESOS_ALLOCATION_ROLE={}", framework.info.fields.role().replace('\0', "")),
        ]);
        let (owner, account) =
            (Owner { framework: key.clone(), id: id.clone(), is_executor }, account_for(&process, account)?);
        Ok(Start { owner, process, needs, account, grace, variables })
    };
    let Some(Parsed { fields: info, raw: raw_info }) = &task.executor else {
        let process =
            scene.processes.start(plan(&id, needs, vec![format!("MESOS_TASK_ID={id}")])?, scene.time);
        scene.tasks.all.entry((key.clone(), id)).and_modify(|task| task.process = Some(process));
        return Ok(());
    };
    if let Some(serial) = *starts_executor {
        let facts = Facts::of_executor(info, serial).map_err(invalid)?;
        let start = plan(&facts.id, facts.needs.clone(), variables_for(info, key, grace, executors)?)?;
        let ticket = scene.allotments.take(claims, facts.needs.leased()).ok_or_else(unleased)?;
        let process = scene.processes.start(start, scene.time);
        executors.add(Executor::new(framework.clone(), facts, raw_info.clone(), ticket, process, grace));
    }
    let executor =
        executors.get(key, &info.executor_id).filter(|it| it.ending.is_none() && !it.is_shutting_down);
    let executor = executor
        .ok_or_else(|| Ending::new(State::Dropped, Reason::ExecutorTerminated, "its executor is ending"))?;
    scene.processes.change_revocable(executor.process, |held| held + needs.revocable);
    executor.launch(id, raw.clone());
    Ok(())
}

/// `MESOS_CHECKPOINT` is left out: some executors take any value for yes, and then outwait a dead agent.
fn variables_for(
    info: &ExecutorInfo,
    key: &Key,
    grace: Duration,
    executors: &mut Executors,
) -> Result<Vec<String>, Ending> {
    if executors.get(key, &info.executor_id).is_some() {
        return Err(Ending::new(
            State::Dropped,
            Reason::ExecutorTerminated,
            "an earlier executor of that id is still ending",
        ));
    }
    let cant_listen = |error| {
        Ending::new(
            State::Failed,
            Reason::ContainerLaunchFailed,
            format!("can't listen for its executor: {error}"),
        )
    };
    let address = executors.address().map_err(cant_listen)?;
    Ok(vec![
        format!("MESOS_AGENT_ENDPOINT={address}"),
        format!("MESOS_SLAVE_PID=slave(1)@{address}"),
        format!("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD={}secs", grace.as_secs_f64()),
    ])
}

/// An admin may name any account, and another only their own.
fn account_for(process: &Process, account: Account) -> Result<Account, Ending> {
    match &process.user {
        Some(user) if account.is_admin => Ok(Account { unix_user: user.clone(), ..account }),
        Some(user) if *user != account.unix_user => Err(invalid(format!(
            "`command.user` is {user:.100}, but {}'s tasks run as their token's account; leave it out",
            account.user
        ))),
        _ => Ok(account),
    }
}

fn kill(
    key: &Key,
    id: &Id,
    grace: Option<Duration>,
    executors: &mut Executors,
    now: Instant,
    scene: &mut Scene<'_>,
) {
    let Some(task) = scene.tasks.get(key, id).filter(|task| !task.state.is_final()) else { return };
    let told = if let Some(process) = task.process {
        let is_told =
            task.state == State::Running && task.framework.info.fields.is_able("TASK_KILLING_STATE");
        scene.processes.end(process, None, true, grace.map(|grace| now + grace.min(LONGEST_GRACE)));
        is_told.then(|| Ending::plain(State::Killing))
    } else {
        let Some(executor) = task.facts.executor.as_ref().and_then(|executor| executors.get(key, executor))
        else {
            return;
        };
        let was_queued = executor.queued.extract_if(.., |queued| queued.0 == *id).count() > 0;
        if was_queued {
            executor.tasks.remove(id);
            scene.processes.change_revocable(executor.process, |held| held - task.facts.needs.revocable);
        }
        let kill_policy =
            grace.map(|it| serde_json::json!({"grace_period": {"nanoseconds": it.as_nanos() as u64}}));
        executor.send(&Event::Kill { kill: executor::Kill { task_id: id, kill_policy } });
        was_queued.then(killed_early)
    };
    told.iter().for_each(|ending| scene.tasks.report(key, id, ending, scene.time, scene.allotments));
}

fn invalid(why: impl ToString) -> Ending {
    Ending::new(State::Error, Reason::TaskInvalid, why)
}

fn unleased() -> Ending {
    Ending::new(State::Dropped, Reason::InvalidOffers, "its agent has not leased that much to the framework")
}
