//! While a leader can't reach etcd, asks its standbys whether another has taken over. If all say no, etcd is down for
//! everyone, and what the leader knows is still current. Otherwise it may be the one that is cut off.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_runtime::StartError;
use kaon_schema::message::Endpoint;

use super::POLL_INTERVAL;

/// How long their answers count. It is longer than a leader's turn takes while it waits for etcd.
const ANSWER_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
struct ProbeState {
    /// Absent while there is no need to ask.
    standbys: Option<Vec<Endpoint>>,
    confirmed_until: Option<Instant>,
}

/// Its thread ends with it.
pub(super) struct StandbyProbe(Arc<Mutex<ProbeState>>);

impl StandbyProbe {
    pub fn start(epoch: u32, certificate: String, token: String) -> Result<Self, StartError> {
        let state = Arc::<Mutex<ProbeState>>::default();
        let shared = Arc::downgrade(&state);
        let confirms = move |standby: Endpoint| {
            let link =
                kaon_runtime::dial(&Endpoint { certificate: certificate.clone(), ..standby }, 0, &token);
            link.is_ok_and(|link| link.masters().is_some_and(|it| !it.is_leader && it.epoch == epoch))
        };
        let ask = move || {
            while let Some(probe) = shared.upgrade().map(Self) {
                let (standbys, asked_at) = (probe.state().standbys.clone(), Instant::now());
                if standbys.is_some_and(|standbys| standbys.into_iter().all(&confirms)) {
                    probe.state().confirmed_until = Some(asked_at + ANSWER_LIFETIME);
                }
                std::thread::sleep(POLL_INTERVAL);
            }
        };
        kaon_runtime::spawn_pinned("standby-probe".into(), None, ask)?;
        Ok(Self(state))
    }

    /// Sets whom to ask from now on, if anyone. Returns until when the last answers count.
    pub fn update(&self, standbys: Option<&[Endpoint]>) -> Option<Instant> {
        let mut state = self.state();
        state.standbys = standbys.map(<[Endpoint]>::to_vec);
        state.confirmed_until
    }

    fn state(&self) -> MutexGuard<'_, ProbeState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
