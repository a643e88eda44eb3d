//! A job's files on their way to its agents: one plain tar of files, folders and symbolic links. Times and owners are
//! left out, so the same files make the same blob.

mod pack;
mod unpack;

pub use pack::pack;
pub use unpack::unpack;
