//! Follows one job of runners to its end.

use std::collections::{BTreeMap, BTreeSet};

use indicatif::ProgressBar;
use kaon_client::{
    AgentInfo, AgentState, Client, Error, Event, Obstacle, Stream, TaskResult, TaskSpec, Unfit,
};

use super::stdout::RunnerStdout;
use super::{PlannedJob, TaskOutcome};
use crate::cluster::agent_checks;
use crate::commands::bench::runner::RunnerAnswer;
use crate::failure::{Failure, status};
use crate::output::sink::{self, Sink, escape_control};

pub const UNREADABLE: &str = "the agent's measurements can't be read; run the same version of kaon on both";

#[derive(Clone, Copy)]
pub struct JobFollower<'a> {
    pub marker: &'a str,
    pub is_live: bool,
    pub bar: &'a ProgressBar,
    pub refused: &'a (dyn Fn(Error) -> Failure + Sync),
}

/// What one attempt has printed, and what is not passed on.
#[derive(Default)]
struct Printed {
    stdout: RunnerStdout,
    stderr: Vec<u8>,
}

impl JobFollower<'_> {
    pub(super) fn follow(
        self,
        mut client: Client,
        mut planned: PlannedJob,
    ) -> Result<Vec<TaskOutcome>, Failure> {
        let mut files = None;
        if planned.spec.image.is_some() {
            let locator = JobFollower { bar: &ProgressBar::hidden(), ..self };
            match locator.follow(client.another()?, planned.locator(self.marker)?)?.pop().map(|it| it.answer)
            {
                Some(Ok(RunnerAnswer::Located(found))) => files = Some(found),
                Some(Err(message)) => return Ok(self.give_up(Vec::new(), &planned, message)),
                _ => return Ok(self.give_up(Vec::new(), &planned, UNREADABLE.into())),
            }
        }
        let (mut job, is_embedded) = (planned.to_job(files.as_ref())?, client.is_embedded());
        job.live = self.is_live;
        let mut run = client.run(job).map_err(self.refused)?;
        planned.sent = None;
        let (mut outcomes, mut printed) = (Vec::new(), BTreeMap::<_, Printed>::new());
        while let Some(event) = run.next_event()? {
            match event {
                Event::Output(chunk) => {
                    self.take(
                        printed.entry((chunk.index, chunk.attempt)).or_default(),
                        chunk.stream,
                        &chunk.bytes,
                    )?;
                }
                Event::Finished(result) => {
                    let earlier = printed.remove(&(result.report.index, result.report.attempt));
                    if let Some(&(task, _)) = planned.requests.get(result.report.index as usize) {
                        let answer = self.answer(&result, earlier.unwrap_or_default())?;
                        outcomes.push(TaskOutcome {
                            task,
                            agent: result.agent.as_deref().map(String::from),
                            answer,
                        });
                    }
                    self.bar.inc(1);
                }
                // Dropping the run cancels its job.
                Event::Unfit(unfit) if planned.agent.is_some() => {
                    let message = match unfit.nearest {
                        Some(AgentInfo { state: AgentState::Up, resources, .. }) => {
                            format!("the agent can't give {}; it has {resources}", needs(&planned.spec))
                        }
                        _ => "the agent is no longer up".into(),
                    };
                    return Ok(self.give_up(outcomes, &planned, message));
                }
                Event::Unfit(unfit) => self.on_unfit(&unfit, &planned.spec, is_embedded)?,
                Event::Notice(message) => self.say(&escape_control(&message)),
                _ => {}
            }
        }
        if outcomes.len() < planned.requests.len() {
            return Err(
                Failure::cluster("the job ended before all of its comparisons had run").hint("run it again")
            );
        }
        Ok(outcomes)
    }

    /// Fails the tasks that are not finished, since no other agent may take them.
    fn give_up(
        self,
        mut outcomes: Vec<TaskOutcome>,
        planned: &PlannedJob,
        message: String,
    ) -> Vec<TaskOutcome> {
        let finished = BTreeSet::from_iter(outcomes.iter().map(|outcome| outcome.task));
        for task in planned.requests.iter().map(|it| it.0).filter(|task| !finished.contains(task)) {
            outcomes.push(TaskOutcome { task, agent: planned.agent.clone(), answer: Err(message.clone()) });
            self.bar.inc(1);
        }
        outcomes
    }

    fn on_unfit(self, unfit: &Unfit, spec: &TaskSpec, is_embedded: bool) -> Result<(), Failure> {
        match &unfit.nearest {
            Some(AgentInfo { name, .. }) if unfit.reason.obstacle == Obstacle::Drain => {
                Err(Failure::cluster(format!("the agent {name} is draining"))
                    .hint(format!("`kaon undrain {name}`")))
            }
            Some(AgentInfo { name, resources, .. }) => {
                let cause =
                    format!("no agent can give {}; the largest, {name}, has {resources}", needs(spec));
                Err(Failure::usage(cause).hint("lower --cpus, --mem or --resource, or start a larger agent"))
            }
            None if is_embedded => agent_checks::check_embedded_labels(unfit),
            None if spec.on.is_empty() => {
                self.say("the benchmark waits, because no agent is up\n  hint: start one with `kaon agent`");
                Ok(())
            }
            None => Err(agent_checks::unmet(status::USAGE)),
        }
    }

    fn say(self, text: &str) {
        self.bar.suspend(|| sink::warn(text));
    }

    fn take(self, printed: &mut Printed, stream: Stream, bytes: &[u8]) -> Result<(), Failure> {
        match stream {
            Stream::Stdout => {
                let commands = printed.stdout.take(bytes, self.marker.as_bytes());
                Sink::with(|sink| sink.write(stream, &commands))
            }
            _ if self.is_live => Sink::with(|sink| sink.write(stream, bytes)),
            _ => {
                printed.stderr.extend_from_slice(bytes);
                Ok(())
            }
        }
    }

    /// The inner error is the task's own.
    fn answer(
        self,
        result: &TaskResult,
        mut printed: Printed,
    ) -> Result<Result<RunnerAnswer, String>, Failure> {
        self.take(&mut printed, Stream::Stdout, &result.report.stdout)?;
        self.take(&mut printed, Stream::Stderr, &result.report.stderr)?;
        let stderr = String::from_utf8_lossy(&printed.stderr);
        Ok(match (result.message(), stderr.strip_prefix("error: ")) {
            (None, _) => {
                // A process that a command left behind may have printed more after it.
                let answers =
                    serde_json::Deserializer::from_slice(printed.stdout.answer().unwrap_or_default());
                answers.into_iter().next().and_then(Result::ok).unwrap_or(Err(UNREADABLE.into()))
            }
            (Some(_), Some(said)) => Err(said.trim_end().into()),
            (Some(message), None) => Err(format!("{message}\n{stderr}").trim_end().into()),
        })
    }
}

fn needs(spec: &TaskSpec) -> String {
    let has_more = spec.needs.mem_bytes > 0 || spec.needs.named.iter().next().is_some();
    format!(
        "{} whole cores{}",
        spec.needs.milli_cpus.0 / 1000,
        if has_more { " and the other needs" } else { "" }
    )
}
