//! One repository in a registry, and the authentication that it asks for.

use std::time::Duration;

use serde::Deserialize;
use ureq::http::Uri;

use super::credentials::Credentials;
use super::http::{self, Answer, Http};
use crate::Error;
use crate::error::quoted;
use crate::reference::{DOCKER_HUB, Reference};

pub(super) struct Repository {
    http: Http,
    reference: Reference,
    /// Ends in `/v2/`.
    base: String,
    credentials: Credentials,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Repository {
    pub fn new(
        reference: Reference,
        credentials: Credentials,
        timeout: Duration,
    ) -> Result<Repository, Error> {
        let host = if reference.host == DOCKER_HUB { "registry-1.docker.io" } else { &reference.host };
        let base = format!("https://{host}/v2/");
        let http = Http::new(&parse(&base)?, timeout);
        Ok(Repository { base: http.settle_scheme(base), http, reference, credentials, authorization: None })
    }

    /// Gets `name` among the repository's `manifests` or `blobs`.
    pub fn get(&mut self, kind: &str, name: &str, accept: &str) -> Result<Answer, Error> {
        let url = parse(&format!("{}{}/{kind}s/{name}", self.base, self.reference.repository))?;
        let mut answer = self.http.get(&url, accept, self.authorization.as_deref())?;
        // This also renews a token that has expired. A challenge from elsewhere must not get the credentials.
        if answer.status() == 401 && http::same_origin(&url, &answer.url) {
            self.authorization = Some(self.meet_challenge(&answer)?);
            answer = self.http.get(&url, accept, self.authorization.as_deref())?;
        }
        match answer.status() {
            200 => Ok(answer),
            401 | 403 if http::same_origin(&url, &answer.url) => Err(self.denied()),
            404 => {
                let what = format!("{kind} {name} in {}", self.reference.repository);
                Err(Error::NotInRegistry { host: self.reference.host.clone(), what })
            }
            _ => Err(answer.unexpected()),
        }
    }

    fn meet_challenge(&self, answer: &Answer) -> Result<String, Error> {
        let headers = answer.response.headers().get_all("www-authenticate");
        let parsed =
            headers.iter().filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok());
        let challenges: Vec<_> = parsed.flatten().collect();
        let find = |scheme| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        if let Some(bearer) = find("bearer") {
            let parameter = |name| {
                let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                found.map(|(_, value)| value.to_unescaped())
            };
            let realm = parameter("realm").and_then(|realm| http::join(&answer.url, &realm));
            let realm =
                realm.ok_or_else(|| http::bad_answer(&answer.url, "wants a token but doesn't say whose"))?;
            self.fetch_token(&realm, parameter("service").as_deref(), &parameter("scope").unwrap_or_default())
        } else if find("basic").is_some() {
            self.credentials.basic.clone().ok_or_else(|| self.denied())
        } else {
            Err(http::bad_answer(&answer.url, "asks for neither basic nor bearer authentication"))
        }
    }

    /// `demanded` are the challenge's scopes. A mirror or a proxy may know the repository by another name.
    fn fetch_token(&self, realm: &Uri, service: Option<&str>, demanded: &str) -> Result<String, Error> {
        let own = format!("repository:{}:pull", self.reference.repository);
        let mut scopes = Vec::from_iter(demanded.split_whitespace().filter(|scope| *scope != own));
        scopes.push(&own);
        let mut form = Vec::from_iter(service.map(|service| ("service", service)));
        let answer = if let Some(token) = &self.credentials.identity_token {
            let scopes = scopes.join(" ");
            let grant = [("grant_type", "refresh_token"), ("client_id", "kaon"), ("refresh_token", token)];
            self.http.post(realm, &[&form[..], &grant, &[("scope", &scopes)]].concat())?
        } else {
            form.extend(scopes.iter().map(|scope| ("scope", *scope)));
            let query: Vec<_> = form.iter().map(|(key, value)| format!("{key}={}", escaped(value))).collect();
            let url =
                format!("{realm}{}{}", if realm.query().is_some() { '&' } else { '?' }, query.join("&"));
            let url =
                url.parse().map_err(|_| http::bad_answer(realm, "has a URL for tokens that is not valid"))?;
            self.http.get(&url, "application/json", self.credentials.basic.as_deref())?
        };
        match answer.status() {
            200 => {}
            400 | 401 | 403 => return Err(self.denied()),
            _ => return Err(answer.unexpected()),
        }
        let grant = serde_json::from_slice::<Grant>(&answer.document()?).ok();
        let mut tokens = grant.into_iter().flat_map(|grant| [grant.token, grant.access_token]).flatten();
        let token =
            tokens.find(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        token.map(|token| format!("Bearer {token}")).ok_or_else(|| http::bad_answer(realm, "gives no token"))
    }

    fn denied(&self) -> Error {
        let Reference { host, repository, .. } = self.reference.clone();
        Error::Denied { host, repository, cure: self.credentials.cure() }
    }
}

fn parse(url: &str) -> Result<Uri, Error> {
    url.parse().map_err(|_| Error::BadName { name: quoted(url), why: "it makes no URL" })
}

fn escaped(value: &str) -> percent_encoding::PercentEncode<'_> {
    percent_encoding::utf8_percent_encode(value, percent_encoding::NON_ALPHANUMERIC)
}
