//! What a task may run on the cluster that runs it: work of the same user that is no less confined.

use std::sync::Arc;

use super::{OpenClaim, Resize, Submit};
use crate::pack::table;
use crate::{ClaimId, Constraint, Container, LeaseId, Template, Volume, Word};

table! {
    /// The content of a task's token, which is valid until `lease` ends. The fields after that say how the task is confined.
    Credential, CredentialArgs {
        user: String,
        agent: String,
        lease: LeaseId,
        /// With 0, its memory has no limit.
        mem_bytes: u64,
        pids: Option<u32>,
        container: Option<Container>,
        revocable: bool,
        on: Vec<Constraint>,
        /// Whether it is a service instance's, which may ask for the addresses of services and nothing else.
        only_finds_services: bool,
        has_bridge: bool,
    }
}

table! {
    /// This many slots of a lease are now waiting for other work, and lend it their cpus. It replaces the last count.
    Lend, LendArgs {
        slots: u32,
        /// One of a direct client's own claims, and one of its leases. With no claim, the lease is that of the
        /// [`Credential`] that the client connected with.
        claim: ClaimId,
        lease: LeaseId,
    }
}

/// How some work would be less confined than the task that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum LessConfined {
    #[error("a task can't start work with more memory than its own limit; ask for less, or raise that limit")]
    Memory,
    #[error(
        "a task can't start work with more processes than its own limit; ask for fewer, or raise that limit"
    )]
    Pids,
    #[error("a task in a container can start work only in its own image; name no other")]
    Image,
    #[error(
        "a task in a container can give its work only volumes that it has itself, and none more writable"
    )]
    Volume,
    #[error("a task in a container can't have output written to the agent's files; collect it as usual")]
    OutputFiles,
    #[error("a revocable task can start only revocable commands")]
    Revocable,
    #[error("a task's work has to meet the task's own conditions on agents")]
    Constraint,
    #[error("only a task in a privileged container can start work in one")]
    Privileged,
    #[error("a task with a network of its own can't start work on the host's, as calls and --warm would be")]
    Network,
}

impl Credential {
    /// For the tasks of a template, in a lease on the agent of this name.
    pub fn new(order: &Resize, agent: &str, template: &Template) -> Self {
        let confined = Self {
            user: order.account.as_ref().map(|account| account.user.clone()).unwrap_or_default(),
            agent: agent.into(),
            lease: order.lease,
            mem_bytes: order.slot.mem_bytes,
            pids: template.pids,
            container: template.container.clone(),
            revocable: template.revocable,
            on: template.on.clone(),
            only_finds_services: false,
            has_bridge: template.bridge.is_some(),
        };
        if template.service.is_none() {
            return confined;
        }
        let Self { user, agent, lease, .. } = confined;
        Self { user, agent, lease, only_finds_services: true, ..Self::default() }
    }

    /// Gives a job the task's own confinement, wherever the job has none of its own.
    pub fn confine(&self, submit: &mut Submit) {
        if submit.policy.needs.mem_bytes == 0 {
            submit.policy.needs.mem_bytes = self.mem_bytes;
        }
        let template = Arc::make_mut(&mut submit.template);
        template.pids = template.pids.or(self.pids);
        template.revocable |= self.revocable && !template.executor && !submit.policy.at_most_once;
        if self.has_bridge && !template.executor && template.fork_server.is_none() {
            template.bridge.get_or_insert_default();
        }
        for constraint in &self.on {
            if !template.on.contains(constraint) {
                template.on.push(constraint.clone());
            }
        }
        if let (None, Some(container)) = (&template.container, &self.container) {
            let Container { image, pinned, volumes, .. } = container.clone();
            template.container =
                Some(Container { image, pinned, volumes, skips_entrypoint: true, ..Container::default() });
            // An image's variables take the place of inherited ones, and its directory of the caller's.
            let inherited = std::mem::take(&mut template.inherited_env);
            let entries =
                inherited.split(|&byte| byte == 0).filter(|it| it.first().is_some_and(|&it| it != b'='));
            template.env.extend(entries.filter(|entry| !entry.starts_with(b"PWD=")).map(Word::literal));
        }
    }

    /// Checks the claim of some work that the task starts.
    pub fn check_claim(&self, claim: &OpenClaim) -> Result<(), LessConfined> {
        if self.mem_bytes > 0 && !(1..=self.mem_bytes).contains(&claim.slot.mem_bytes) {
            return Err(LessConfined::Memory);
        }
        self.check_placement(claim.revocable, &claim.on)
    }

    /// Checks the template of that work.
    pub fn check_template(&self, template: &Template) -> Result<(), LessConfined> {
        self.check_placement(template.revocable, &template.on)?;
        if self.pids.is_some_and(|most| template.pids.is_none_or(|pids| pids > most)) {
            return Err(LessConfined::Pids);
        }
        if self.has_bridge && template.bridge.is_none() {
            return Err(LessConfined::Network);
        }
        let Some(own) = &self.container else { return Ok(()) };
        let is_own_image =
            |it: &&Container| it.image == own.image && (it.pinned.is_empty() || it.pinned == own.pinned);
        let container = template.container.as_ref().filter(is_own_image).ok_or(LessConfined::Image)?;
        if container.privileged && !own.privileged {
            return Err(LessConfined::Privileged);
        }
        let is_own_volume = |it: &Volume| {
            own.volumes.iter().any(|own| own.source == it.source && (it.read_only || !own.read_only))
        };
        if !container.volumes.iter().all(is_own_volume) {
            return Err(LessConfined::Volume);
        }
        if template.stdout_path.is_some() || template.stderr_path.is_some() {
            return Err(LessConfined::OutputFiles);
        }
        Ok(())
    }

    fn check_placement(&self, is_revocable: bool, on: &[Constraint]) -> Result<(), LessConfined> {
        if self.revocable && !is_revocable {
            return Err(LessConfined::Revocable);
        }
        if self.on.iter().all(|own| on.contains(own)) { Ok(()) } else { Err(LessConfined::Constraint) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Change = fn(&mut Template);

    fn credential() -> Credential {
        let volumes = vec![Volume { source: "/data".into(), target: "/data".into(), read_only: true }];
        Credential {
            mem_bytes: 100,
            pids: Some(10),
            container: Some(Container {
                image: "app".into(),
                pinned: "1".into(),
                volumes,
                ..Container::default()
            }),
            revocable: true,
            has_bridge: true,
            on: vec!["rack=a".parse().unwrap()],
            ..Credential::default()
        }
    }

    fn confined() -> Submit {
        let mut submit = Submit::default();
        Arc::make_mut(&mut submit.template).inherited_env = "A=1\0PWD=/\0".into();
        credential().confine(&mut submit);
        submit
    }

    fn container(template: &mut Template) -> &mut Container {
        template.container.as_mut().unwrap()
    }

    #[test]
    fn a_job_with_no_confinement_gets_that_of_its_task() {
        let Submit { template, policy, .. } = confined();
        assert_eq!(credential().check_claim(&OpenClaim::of(&template, &policy)), Ok(()));
        assert_eq!(credential().check_template(&template), Ok(()));
        assert_eq!(template.env, [Word::literal("A=1")]);
    }

    #[test]
    fn each_way_to_be_less_confined_is_refused() {
        let changes: [(Change, _); 12] = [
            (|it| it.bridge = None, LessConfined::Network),
            (|it| container(it).privileged = true, LessConfined::Privileged),
            (|it| it.pids = None, LessConfined::Pids),
            (|it| it.pids = Some(11), LessConfined::Pids),
            (|it| it.container = None, LessConfined::Image),
            (|it| container(it).image = "other".into(), LessConfined::Image),
            (|it| container(it).pinned = "2".into(), LessConfined::Image),
            (|it| container(it).volumes[0].read_only = false, LessConfined::Volume),
            (|it| container(it).volumes[0].source = "/".into(), LessConfined::Volume),
            (|it| it.stderr_path = Some(Word::literal("/log")), LessConfined::OutputFiles),
            (|it| it.revocable = false, LessConfined::Revocable),
            (|it| it.on.clear(), LessConfined::Constraint),
        ];
        for (change, refusal) in changes {
            let mut template = Template::clone(&confined().template);
            change(&mut template);
            assert_eq!(credential().check_template(&template), Err(refusal));
        }
        for mem_bytes in [0, 101] {
            let Submit { template, mut policy, .. } = confined();
            policy.needs.mem_bytes = mem_bytes;
            assert_eq!(
                credential().check_claim(&OpenClaim::of(&template, &policy)),
                Err(LessConfined::Memory)
            );
        }
    }
}
