//! The messages that bring imported images to the master, and from there to agents.

use crate::pack::table;

table! {
    /// A part of an image, or a job's files.
    ImageBlob, ImageBlobArgs {
        /// As sha256:HEX.
        digest: String,
        bytes: u64,
    }
}

table! {
    /// An imported image. Its id is the digest of its config.
    ImageInfo, ImageInfoArgs {
        name: String,
        config: ImageBlob,
        layers: Vec<ImageBlob>,
        /// In Unix time.
        imported_us: u64,
    }
}

table! {
    /// Asks for the image of an id or a name. With neither, for those whose names follow `after`.
    AskImages, AskImagesArgs {
        name: String,
        id: String,
        after: String,
    }
}

table! {
    /// Some images, by name.
    ImageList, ImageListArgs {
        images: Vec<ImageInfo>,
        last: bool,
        /// The same as in BlobPiece, for an image that was added or removed.
        copies_version: u64,
    }
}

table! {
    /// The next bytes of a blob. An empty message at offset 0 begins the upload.
    PutBlob, PutBlobArgs {
        blob: ImageBlob,
        offset: u64,
        bytes: Vec<u8>,
        /// Whether it is a job's files, which are kept at least while this connection is open.
        is_bundle as is_parcel: bool,
        /// Whether that job is attached. Its client sends the files to a later master itself, so this one keeps no copy.
        is_transient: bool,
    }
}

table! {
    /// Asks for a blob's bytes from `offset`.
    ReadBlob, ReadBlobArgs {
        digest: String,
        offset: u64,
        is_bundle as is_parcel: bool,
        /// If not 0, the most bytes that are wanted.
        most_bytes: u32,
    }
}

table! {
    /// Answers ReadBlob with bytes, and PutBlob with how many the master has: all, if it had the blob before.
    BlobPiece, BlobPieceArgs {
        offset: u64,
        bytes: Vec<u8>,
        /// Something about an upload that its user should hear.
        warning: String,
        /// If not 0, the standbys are copying the blob, and have it once Copies.copied is this.
        copies_version: u64,
    }
}

table! {
    /// Gives a name to an image whose blobs the master has. Answered by ImageList, as is RemoveImage.
    AddImage, AddImageArgs {
        image: ImageInfo,
    }
}

table! {
    /// Deletes an imported image.
    RemoveImage, RemoveImageArgs {
        name: String,
    }
}

table! {
    /// How far the standbys have copied the leader's images and large sent files. A client sends it empty, to ask.
    Copies, CopiesArgs {
        /// From a standby: the version that it has copied. From the leader: its own.
        version: u64,
        is_standby: bool,
        /// From the leader: the lowest version of any standby.
        copied: u64,
        /// From the leader to a standby: what it has put into its library, so that one which shares that can tell.
        marker: String,
        /// Why a copy is missing all the same.
        warning: String,
    }
}
