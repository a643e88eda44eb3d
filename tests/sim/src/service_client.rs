//! A client that starts a service, changes it a few times, and removes it once the faults have stopped.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use kaon_schema::message::{
    ApplyService, AskServices, ControlService, Denial, Denied, ServiceInfo, ServiceState, ServiceVerb,
};
use kaon_schema::{Message, MilliCpus, Resources, STORE_SHARD, Supervision, Template, Word};

use crate::net::{Net, SimNode};
use crate::script::{ScriptLink, ScriptedClient};
use crate::truth::Truth;

const NAME: &str = "service";

pub fn start(truth: &Rc<RefCell<Truth>>, net: &mut Net) -> ScriptedClient {
    let truth = truth.clone();
    ScriptedClient::start(SimNode::ServiceClient, STORE_SHARD, |link| run(link, truth), net)
}

async fn run(mut link: ScriptLink, truth: Rc<RefCell<Truth>>) {
    let mut instances = link.rng.u32(1..=3);
    let supervision = Supervision {
        name: NAME.into(),
        backoff_us: 50_000,
        longest_backoff_us: 200_000,
        ..Supervision::default()
    };
    let template =
        Template { argv: vec![Word::literal("server")], service: Some(supervision), ..Template::default() };
    let apply = ApplyService {
        template: Arc::new(template),
        needs: Resources::new(MilliCpus(250), 0),
        instances: Some(instances),
        stops_first: link.rng.bool(),
        ..ApplyService::default()
    };
    link.ask(apply).await;

    for _ in 0..link.rng.u8(..3) {
        link.pause(4000).await;
        truth.borrow_mut().may_stop_instances = true;
        let verb = if link.rng.bool() { ServiceVerb::Restart } else { ServiceVerb::Scale };
        if verb == ServiceVerb::Scale {
            instances = link.rng.u32(1..=3);
        }
        let version = status(&mut link).await.version;
        link.ask(ControlService { name: NAME.into(), verb, instances, version, ..ControlService::default() })
            .await;
    }

    // The world gives up on a seed in which this never comes true.
    loop {
        link.pause(1000).await;
        let service = status(&mut link).await;
        let truth = truth.borrow();
        let is_settled = matches!(service.state, ServiceState::Running | ServiceState::Halted);
        if truth.is_calm && is_settled && service.running == instances && truth.instances == instances {
            break;
        }
    }

    truth.borrow_mut().may_stop_instances = true;
    let remove = ControlService { name: NAME.into(), verb: ServiceVerb::Remove, ..ControlService::default() };
    while !matches!(
        link.exchange(remove.clone().into()).await,
        Some(Message::Denied(Denied { kind: Denial::NotFound, .. }))
    ) {
        link.pause(300).await;
    }
}

async fn status(link: &mut ScriptLink) -> ServiceInfo {
    match link.ask(AskServices { name: NAME.into(), ..AskServices::default() }).await {
        Message::ServiceList(mut list) => {
            list.services.pop().expect("a service that was acknowledged exists")
        }
        other => panic!("a question about a service got {other:?}"),
    }
}
