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
        /// Whether that job is attached, and so ends with its master, which then keeps no copy for the next one.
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
