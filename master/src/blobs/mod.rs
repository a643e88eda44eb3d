//! The blob service: a thread that stores imported images and the files that jobs are sent with (**bundles**).
//!
//! Both kinds of blob take one path: `PutBlob` goes through [`uploads`] into a [`kaon_blobs::BlobStore`], under one
//! quota for each user, and `ReadBlob` reads from it. They differ only in what keeps a blob. An image's blobs stay
//! while a name refers to them ([`images`]), and a bundle while a connection, job or service does ([`bundles`]). With
//! several masters, each has [`copies`] of them.

pub(crate) mod bundles;
pub(crate) mod copies;
mod denials;
mod images;
pub(crate) mod service;
pub(crate) mod uploads;

pub(crate) use self::images::{check_image, image_info};
