//! One repository in a registry, and the authentication that it asks for.

use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Uri};

use super::credentials::RegistryCredentials;
use super::http::{self, RegistryHttp, RegistryResponse};
use super::retry::{Backoff, RequestFailure};
use crate::ImageError;
use crate::error::quoted;
use crate::reference::{DOCKER_HUB, Reference};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub(super) struct Repository {
    http: RegistryHttp,
    reference: Reference,
    /// Ends in `/v2/`.
    base: String,
    /// Until it has, the scheme of `base` is not settled.
    has_answered: bool,
    credentials: RegistryCredentials,
    authorization: Option<String>,
    /// How long after its first failure a request may be tried again.
    pub retry_time: Duration,
}

/// For one of the repository's manifests or blobs.
pub(super) struct RegistryRequest<'a> {
    method: Method,
    kind: &'static str,
    name: &'a str,
    accept: &'static str,
    /// The first byte that is wanted.
    offset: u64,
}

impl<'a> RegistryRequest<'a> {
    pub fn blob(digest: &'a str, offset: u64) -> RegistryRequest<'a> {
        RegistryRequest { method: Method::GET, kind: "blob", name: digest, accept: "*/*", offset }
    }

    fn manifest(method: Method, name: &'a str) -> RegistryRequest<'a> {
        RegistryRequest { method, kind: "manifest", name, accept: MANIFEST_TYPES, offset: 0 }
    }
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl Repository {
    pub fn new(
        reference: Reference,
        credentials: RegistryCredentials,
        timeout: Duration,
        retry_time: Duration,
    ) -> Result<Repository, ImageError> {
        let host = if reference.host == DOCKER_HUB { "registry-1.docker.io" } else { &reference.host };
        let base = format!("https://{host}/v2/");
        let http = RegistryHttp::new(&parse(&base)?, timeout);
        Ok(Repository {
            base,
            has_answered: false,
            http,
            reference,
            credentials,
            authorization: None,
            retry_time,
        })
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.retry_time)
    }

    /// The manifest or the index of a tag or a digest.
    pub fn manifest(&mut self, name: &str) -> Result<Vec<u8>, ImageError> {
        self.with_retries(|it| it.ask(&RegistryRequest::manifest(Method::GET, name))?.document())
    }

    /// What a tag stands for, if the registry tells that to a HEAD. Otherwise a GET will tell, or say why not.
    #[cfg(feature = "cache")]
    pub fn digest_of(&mut self, tag: &str) -> Result<Option<crate::Digest>, ImageError> {
        self.with_retries(|it| {
            let answer = it.send(&RegistryRequest::manifest(Method::HEAD, tag))?;
            let digest = answer.header("docker-content-digest").filter(|_| answer.status() == 200);
            Ok(digest.and_then(|digest| digest.parse().ok()))
        })
    }

    /// Makes one try at getting something.
    pub fn ask(&mut self, request: &RegistryRequest<'_>) -> Result<RegistryResponse, RequestFailure> {
        let answer = self.send(request)?;
        match answer.status() {
            200 => Ok(answer),
            206 if request.offset > 0 => Ok(answer),
            401 | 403 if http::same_origin(&parse(&self.base)?, &answer.url) => Err(self.denied().into()),
            404 => {
                let what = format!("{} {} in {}", request.kind, request.name, self.reference.repository);
                Err(ImageError::NotInRegistry { host: self.reference.host.clone(), what }.into())
            }
            _ => Err(answer.unexpected().into()),
        }
    }

    fn with_retries<T>(
        &mut self,
        attempt: impl Fn(&mut Self) -> Result<T, RequestFailure>,
    ) -> Result<T, ImageError> {
        let mut backoff = self.backoff();
        loop {
            match attempt(self) {
                Ok(outcome) => return Ok(outcome),
                Err(failure) => backoff.wait(failure, self.http.has_connected())?,
            }
        }
    }

    fn send(&mut self, request: &RegistryRequest<'_>) -> Result<RegistryResponse, RequestFailure> {
        let RegistryRequest { method, kind, name, accept, offset } = request;
        let base =
            if self.has_answered { self.base.clone() } else { self.http.detect_scheme(self.base.clone()) };
        let url = parse(&format!("{base}{}/{kind}s/{name}", self.reference.repository))?;
        let mut answer = self.http.send(method, &url, accept, *offset, self.authorization.as_deref())?;
        self.base = base;
        self.has_answered = true;
        // This also renews a token that has expired. A challenge from elsewhere must not get the credentials.
        if answer.status() == 401 && http::same_origin(&url, &answer.url) {
            self.authorization = Some(self.answer_challenge(&answer)?);
            answer = self.http.send(method, &url, accept, *offset, self.authorization.as_deref())?;
        }
        Ok(answer)
    }

    fn answer_challenge(&self, answer: &RegistryResponse) -> Result<String, RequestFailure> {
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
            self.credentials.basic.clone().ok_or_else(|| self.denied().into())
        } else {
            Err(answer.bad("asks for neither basic nor bearer authentication").into())
        }
    }

    /// `demanded` are the challenge's scopes. A mirror or a proxy may know the repository by another name.
    fn fetch_token(
        &self,
        realm: &Uri,
        service: Option<&str>,
        demanded: &str,
    ) -> Result<String, RequestFailure> {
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
            self.http.send(&Method::GET, &url, "application/json", 0, self.credentials.basic.as_deref())?
        };
        match answer.status() {
            200 => {}
            400 | 401 | 403 => return Err(self.denied().into()),
            _ => return Err(answer.unexpected().into()),
        }
        let grant = serde_json::from_slice::<TokenResponse>(&answer.document()?).ok();
        let mut tokens = grant.into_iter().flat_map(|grant| [grant.token, grant.access_token]).flatten();
        let token =
            tokens.find(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(format!("Bearer {}", token.ok_or_else(|| http::bad_answer(realm, "gives no token"))?))
    }

    fn denied(&self) -> ImageError {
        let Reference { host, repository, .. } = self.reference.clone();
        ImageError::Denied { host, repository, hint: self.credentials.hint() }
    }
}

fn parse(url: &str) -> Result<Uri, ImageError> {
    url.parse().map_err(|_| ImageError::BadName { name: quoted(url), why: "it makes no URL" })
}

fn escaped(value: &str) -> percent_encoding::PercentEncode<'_> {
    percent_encoding::utf8_percent_encode(value, percent_encoding::NON_ALPHANUMERIC)
}
