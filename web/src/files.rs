//! The dashboard's files. They hold no data, and so need no token.

use hyper::body::Bytes;
use hyper::{Method, Request, Response};

use crate::reply::{self, ApiError};

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "charts.css",
    "actions.js",
    "api.js",
    "charts.js",
    "dom.js",
    "format.js",
    "logs.js",
    "main.js",
    "parts.js",
    "route.js",
    "stages.js",
    "terminal.js",
    "views/agents.js",
    "views/job.js",
    "views/jobs.js",
    "views/overview.js",
    "views/services.js",
    "views/task.js",
    "views/usage.js",
    "views/work.js",
];

pub fn answer(request: &Request<Bytes>) -> Result<Response<Bytes>, ApiError> {
    let path = request.uri().path();
    let wanted = if path == "/" { Some("index.html") } else { path.strip_prefix("/page/") };
    let (name, content) = FILES.iter().find(|(name, _)| Some(*name) == wanted).ok_or_else(|| {
        ApiError::not_found("there is no such page; the dashboard is at /, and its API under /api/v1/")
    })?;
    reply::allow(request, Method::GET)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(reply::with_type(kind, Bytes::from_static(content.as_bytes())))
}
