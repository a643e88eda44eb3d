//! Finds the user behind a request to the gateway's port.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{Request, StatusCode};
use kaon_master::{User, UserTable};
use kaon_mesos::transport::MesosHttpError;
use kaon_runtime::http::token_in;
use kaon_schema::message::Right;

use crate::frameworks::Frameworks;

/// What a request's head says of its sender.
pub(crate) struct MesosCaller {
    token: Option<String>,
    pub(crate) stream: Option<String>,
}

impl MesosCaller {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let header = |name: &str| request.headers().get(name)?.to_str().ok();
        Self {
            token: header(AUTHORIZATION.as_str()).and_then(token_in),
            stream: header("mesos-stream-id").map(Into::into),
        }
    }

    /// For a subscription whose credentials are in its body.
    pub(crate) fn or_token(self, token: Option<&String>) -> Self {
        Self { token: self.token.or(token.cloned()), ..self }
    }

    /// The user and their token. `anonymous` is the token of whoever shows none of the cluster's, if that is allowed.
    pub(crate) fn bearer<'a>(
        &'a self,
        users: &'a UserTable,
        anonymous: Option<&'a str>,
    ) -> Option<(&'a Arc<User>, &'a str)> {
        self.token
            .as_deref()
            .into_iter()
            .chain(anonymous)
            .find_map(|token| Some((users.bearer_of(token)?, token)))
    }

    /// For the scheduler API, where a stream's id stands for the token that subscribed.
    pub(crate) fn user(
        &self,
        users: &UserTable,
        frameworks: &Frameworks,
        anonymous: Option<&str>,
    ) -> Option<Arc<User>> {
        let subscriber =
            self.stream.as_ref().filter(|_| self.token.is_none()).and_then(|it| frameworks.subscriber(it));
        subscriber.or_else(|| Some(self.bearer(users, anonymous)?.0)).cloned()
    }

    /// The answer to a caller with no valid token.
    pub(crate) fn unknown(&self) -> MesosHttpError {
        let cause =
            if self.token.is_some() { "the token is not this cluster's, or was revoked; " } else { "" };
        let hint = "send a kaon token as the password of Basic authentication, with any name";
        MesosHttpError(StatusCode::UNAUTHORIZED, format!("{cause}{hint}"))
    }
}

pub(crate) fn check(user: &User, right: Right) -> Result<(), MesosHttpError> {
    let role = user.info.role;
    if right.is_given_to(role) { Ok(()) } else { Err(MesosHttpError::forbidden(right.refusal(role))) }
}
