//! What an image may hold at most. Beyond any of these it is refused.

use crate::Fault;

/// One limit.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// The largest number that is allowed.
    pub most: u64,
    what: &'static str,
    cure: &'static str,
}

const SHRINK: &str = "leave some files out, and give them to tasks on a --volume";
const REBUILD: &str = "build or save the image again with a usual tool";
const SEND_LESS: &str = "send less, or put the files on a shared disk";

/// The size of an index, a manifest, a config, or an image's `/etc/passwd` or `/etc/group`.
pub const DOCUMENT_BYTES: Limit = Limit { most: 4 << 20, what: "bytes in a document", cure: REBUILD };
/// An image's layers.
pub const LAYERS: Limit = Limit { most: 256, what: "layers", cure: "merge some" };
/// Indexes inside one another.
pub const INDEX_DEPTH: Limit = Limit { most: 4, what: "nested indexes", cure: REBUILD };
/// The indexes and manifests that are read to find one image.
pub const DOCUMENTS: Limit =
    Limit { most: 32, what: "indexes and manifests to search", cure: "name the image by its digest" };
/// The size of a blob, of a spooled archive, of a layer's tar, and of all the files in an image's layers.
pub const BYTES: Limit = Limit { most: 256 << 30, what: "bytes", cure: SHRINK };
/// The entries in all of an image's layers, and the directories in its root.
pub const ENTRIES: Limit = Limit { most: 2_000_000, what: "entries", cure: SHRINK };
/// The names, link targets and extended attributes in all of an image's layers, which are held in memory.
pub const NAME_BYTES: Limit = Limit { most: 512 << 20, what: "bytes of names and attributes", cure: SHRINK };
/// One entry's tar headers.
pub const HEADER_BYTES: Limit = Limit { most: 1 << 20, what: "bytes in an entry's headers", cure: REBUILD };
/// The parts of a path, before and after symbolic links are followed.
pub const PATH_DEPTH: Limit =
    Limit { most: 128, what: "levels in a path", cure: "shorten it, or mend a link that loops" };
/// The members of an archive.
pub const MEMBERS: Limit =
    Limit { most: 100_000, what: "files in an archive", cure: "save fewer images in it" };
/// The size of a bundle, and of the files in it.
pub const BUNDLE_BYTES: Limit = Limit { most: 4 << 30, what: "bytes", cure: SEND_LESS };
/// The files, folders and links in a bundle.
pub const BUNDLE_ENTRIES: Limit = Limit { most: 100_000, what: "files", cure: SEND_LESS };

impl Limit {
    pub(crate) fn check(self, count: impl TryInto<u64>) -> Result<(), Fault> {
        if count.try_into().is_ok_and(|count| count <= self.most) { Ok(()) } else { Err(self.fault()) }
    }

    pub(crate) fn fault(self) -> Fault {
        Fault::TooLarge { most: self.most, what: self.what, cure: self.cure }
    }
}
