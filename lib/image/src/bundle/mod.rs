//! Files on their way to a job's tasks, or back from one: a plain tar of files, folders and symbolic links. Times and
//! owners are left out, so the same files make the same blob.

mod pack;
mod returned;
mod unpack;

pub use pack::{BlobWriter, Packer, pack};
pub use returned::ReturnedFiles;
pub use unpack::{Unpacker, unpack};
