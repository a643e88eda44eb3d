//! Serves clients' requests: checks whose job or service each names, and passes it to whatever keeps that. A change is
//! answered only once it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kaon_runtime::ConnId;
use kaon_schema::Message;
use kaon_schema::message::{Accepted, Denial, Denied, Submit};

use super::desk::{Desk, View};
use super::drains::Drains;
use super::submissions::Submissions;
use super::{control, explain, no_job, reconcile, results};
use crate::allocator;
use crate::blobs::service::{Errand, Work, check_image};
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::jobs::feeds::Feeds;
use crate::jobs::records::Records;
use crate::jobs::recovery::Recovery;
use crate::journal::{Answer, Held};
use crate::services::Services;
use crate::store::rows::{Bearer, Kind};
use crate::store::{Read, StoreError, Write};
use crate::users::{OUTDATED, User, UserId, Users};

/// The rest of the shard, as far as a request reads or changes it.
pub(super) struct Context<'a> {
    pub records: &'a mut Records,
    pub feeds: &'a mut Feeds,
    pub services: &'a mut Services,
    pub recovery: &'a Recovery,
    pub shortage: Option<&'a str>,
    pub errands: &'a mut Vec<Errand>,
    pub jobs: &'a mut Jobs,
    pub agent_table: &'a AgentTable,
    pub now: Instant,
    /// The same in microseconds since 1970.
    pub now_us: u64,
}

pub(super) struct Requests {
    pub desk: Desk,
    submissions: Submissions,
    drains: Drains,
    /// As they were decided. The other threads get them once they are stored.
    users: Arc<Users>,
    /// The clients that have sent the blob service a blob.
    importers: BTreeSet<ConnId>,
}

impl Requests {
    pub fn new(users: Arc<Users>, drained: BTreeSet<String>) -> Self {
        let (desk, submissions, importers) = Default::default();
        Self { desk, submissions, drains: Drains(drained), users, importers }
    }

    /// Whether a client's message is one. Only the first shard has `requests`.
    pub fn takes(requests: Option<&Self>, conn: ConnId, message: &Message) -> bool {
        match message {
            Message::Submit(submit) => submit.detach.is_some(),
            Message::Inputs(_) => requests.is_some_and(|it| it.submissions.is_uploading(conn)),
            Message::AskJob(_)
            | Message::ListJobs(_)
            | Message::Control(_)
            | Message::ReadResults(_)
            | Message::ReadOutput(_)
            | Message::Reconcile(_)
            | Message::ApplyService(_)
            | Message::ControlService(_)
            | Message::AskServices(_)
            | Message::Drain(_)
            | Message::Explain(_)
            | Message::PutUser(_)
            | Message::RevokeUser(_)
            | Message::AskUsers(_)
            | Message::ReadLog(_) => true,
            other => is_about_images(other),
        }
    }

    /// For one that the desk has admitted.
    pub fn on_request(&mut self, conn: ConnId, user: &User, request: Message, context: Context<'_>) {
        let served = self
            .check_owner(user, &request, &context)
            .and_then(|()| self.serve(conn, user, request, context));
        if let Err(denied) = served {
            self.desk.answer(conn, Err::<Message, _>(denied));
        }
    }

    /// The commit that this client waited for has failed.
    pub fn on_unwritten(&mut self, conn: ConnId, error: &StoreError, records: &mut Records) {
        self.submissions.abandon(conn, records);
        let mut denied = cant_write(error);
        if error.is_passing {
            denied.message += "\n  the request may yet take effect, so look before you repeat it";
        }
        self.desk.answer(conn, Err::<Message, _>(denied));
    }

    /// Gives what tells the blob service, if that has to know.
    pub fn on_closed(&mut self, conn: ConnId, records: &mut Records) -> Option<Errand> {
        self.desk.on_client_left(conn);
        self.submissions.abandon(conn, records);
        self.importers.take(&conn).map(|conn| Errand(Work::Closed(conn)))
    }

    /// Refuses a request for the content of another's job or service, or to change it.
    fn check_owner(&self, user: &User, request: &Message, context: &Context<'_>) -> Result<(), Denied> {
        // Its connection ends only once the change is stored.
        self.users.still(user).ok_or_else(|| Denied::new(Denial::Forbidden, OUTDATED))?;
        let job = match request {
            // The job names the paths, so its owner could have an admin's own files sent.
            Message::Control(it)
                if !it.sent.is_empty()
                    && context
                        .records
                        .jobs
                        .get(&it.job)
                        .is_some_and(|job| job.description.owner.0 != user.info.name) =>
            {
                let why = "only a job's owner may send its files anew; retry with --as-sent";
                return Err(Denied::new(Denial::Forbidden, why));
            }
            Message::Control(it) => it.job,
            Message::ReadResults(it) => it.job,
            Message::ReadOutput(it) => it.job,
            other => return context.services.check_owner(user, &self.users, other),
        };
        context
            .records
            .jobs
            .get(&job)
            .map_or(Ok(()), |it| user.check_use(&it.description.owner.0, format_args!("job {}", job.0)))
    }

    /// Makes or revokes a user, for the other threads to hear of once that is stored.
    fn change_users(&mut self, request: Message, context: &mut Context<'_>) -> Result<Answer, Denied> {
        let Context { records, feeds, services, jobs, .. } = context;
        let mut users = Users::clone(&self.users);
        let (change, name) = match request {
            Message::RevokeUser(revoke) => {
                users.revoke(&revoke.name)?;
                (Kind::User.delete(&[UserId::of(&revoke.name).0]), revoke.name)
            }
            Message::PutUser(put) => {
                let user = users.put(put)?;
                (Kind::User.put(&[user.id.0], &Bearer::new(user)), user.info.name.clone())
            }
            other => unreachable!("{} changes no user", other.name()),
        };
        if users.runner(UserId::of(&name)).is_none() {
            control::cancel_all_of(&name, records, feeds, jobs);
            services.stop_all_of(&name, jobs);
        }
        self.users = Arc::new(users);
        records.journal.write(Write::Row(None, change));
        records.journal.hold(Held::Effect(Effect::Allocator(allocator::Mail::Users(self.users.clone()))));
        Ok(Answer::Done)
    }

    fn serve(
        &mut self,
        conn: ConnId,
        user: &User,
        request: Message,
        mut context: Context<'_>,
    ) -> Result<(), Denied> {
        let Context {
            ref mut records,
            ref mut feeds,
            ref mut services,
            ref mut jobs,
            shortage,
            agent_table,
            now_us,
            ..
        } = context;
        // Only its answer was lost, so it needs nothing of the disk.
        if let Message::Submit(Submit { detach: Some(detach), .. }) = &request
            && let Some(job) =
                records.with_key(&user.info.name, &detach.key).filter(|&job| records.shown(job).is_some())
        {
            self.submissions.abandon(conn, records);
            self.desk.answer(conn, Ok(Accepted { job }));
            return Ok(());
        }
        let is_change = matches!(
            request,
            Message::Submit(_)
                | Message::Inputs(_)
                | Message::Control(_)
                | Message::ApplyService(_)
                | Message::ControlService(_)
                | Message::Drain(_)
                | Message::PutUser(_)
                | Message::RevokeUser(_)
        );
        if let Some(error) = records.journal.failure().filter(|_| is_change).cloned() {
            self.submissions.abandon(conn, records);
            return Err(cant_write(&error));
        }
        if let (Some(why), Message::Submit(_) | Message::Inputs(_)) = (shortage, &request) {
            self.submissions.abandon(conn, records);
            return Err(Denied::new(Denial::Store, why));
        }
        let answer = match request {
            Message::Submit(submit) => {
                self.submissions.on_submit((conn, user), submit, records, feeds, jobs, now_us)?
            }
            Message::Inputs(inputs) => self.submissions.on_inputs(conn, inputs, records, feeds, now_us)?,
            Message::PutUser(_) | Message::RevokeUser(_) => self.change_users(request, &mut context)?,
            Message::Control(control) => {
                control::carry_out(&control, &self.users, records, feeds, jobs, agent_table, now_us)?
            }
            Message::ApplyService(apply) => {
                let checked = apply.template.check_as_sent(apply.needs).and(check_image(&apply.template));
                checked.map_err(|invalid| Denied::new(Denial::Invalid, invalid))?;
                Answer::Services(services.apply(user, &self.users, apply, jobs, agent_table, now_us)?)
            }
            Message::ControlService(control) => {
                Answer::Services(services.control(user, &self.users, &control, jobs, agent_table, now_us)?)
            }
            Message::Drain(drain) => {
                self.drains.carry_out(drain, agent_table, &mut records.journal).map(|()| Answer::Done)?
            }
            Message::AskServices(ask) if records.journal.failure().is_none() => {
                Answer::Services(services.list(user, &self.users, &ask, agent_table)?)
            }
            other => return self.read(conn, user, other, context),
        };
        context.records.journal.hold(Held::Answer(conn, answer));
        Ok(())
    }

    fn read(
        &mut self,
        conn: ConnId,
        user: &User,
        request: Message,
        context: Context<'_>,
    ) -> Result<(), Denied> {
        let Context { records, feeds, services, recovery, errands, jobs, agent_table, now, .. } = context;
        match request {
            Message::AskJob(ask) => self.desk.on_ask(conn, &ask, &user.info.name, records, now)?,
            Message::AskUsers(ask) => self.desk.answer(conn, Ok(self.users.list(user, &ask.after))),
            Message::Explain(ask) => match explain::job(View { records, feeds, jobs, agent_table }, ask.job)?
            {
                explain::Finding::Known(explanation) => self.desk.answer(conn, Ok(explanation)),
                explain::Finding::WithAllocator(claim) => {
                    jobs.effects.push(Effect::Allocator(allocator::Mail::Explain(conn, claim)))
                }
            },
            Message::ListJobs(list) => {
                self.desk.answer(conn, Ok(View { records, feeds, jobs, agent_table }.list(&list)))
            }
            Message::ReadResults(request) => {
                feeds.reads.push(Read::Results(conn, results::begin(request, records)?))
            }
            Message::ReadOutput(request) => {
                records.shown(request.job).ok_or_else(|| no_job(request.job))?;
                feeds.reads.push(Read::Output(conn, request));
            }
            Message::Reconcile(request) => {
                let name = |agent| recovery.name(agent).unwrap_or_else(|| agent_table.name(agent)).to_owned();
                self.desk.answer(conn, reconcile::answer(&request, records, &name));
            }
            Message::AskServices(ask) => {
                self.desk.answer(conn, services.list(user, &self.users, &ask, agent_table))
            }
            Message::ReadLog(request) => services.read_log(conn, request, agent_table, now)?,
            about_images => {
                self.importers.extend(matches!(about_images, Message::PutBlob(_)).then_some(conn));
                let is_change = matches!(about_images, Message::AddImage(_) | Message::RemoveImage(_));
                let in_use = if is_change { services.images() } else { BTreeMap::new() };
                errands.push(Errand(Work::Request {
                    conn,
                    user: user.id,
                    request: Box::new(about_images),
                    in_use,
                }));
            }
        }
        Ok(())
    }
}

fn is_about_images(message: &Message) -> bool {
    use Message::{AddImage, AskImages, PutBlob, ReadBlob, RemoveImage};
    matches!(message, AskImages(_) | PutBlob(_) | ReadBlob(_) | AddImage(_) | RemoveImage(_))
}

fn cant_write(error: &StoreError) -> Denied {
    Denied::new(
        Denial::Store,
        format!("the master can't write {error}\n  hint: {}; it then goes on by itself", error.cure),
    )
}
