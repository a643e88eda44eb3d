//! Layers, built entry by entry.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tar::{Builder, EntryType, Header};

const BUSYBOX: &str = "/bin/busybox";

/// A layer's entries, in order. Names go into the tar as they are, so they may be ones that a layer must not have.
#[derive(Clone, Debug, Default)]
pub struct Layer {
    items: Vec<Item>,
}

#[derive(Clone, Debug)]
struct Item {
    kind: EntryType,
    path: String,
    /// A file's bytes, or a link's target.
    content: Vec<u8>,
    owner: (u32, u32),
    mode: u32,
    mtime_s: u64,
    records: Vec<(String, Vec<u8>)>,
}

impl Layer {
    /// An empty layer.
    pub fn new() -> Layer {
        Layer::default()
    }

    /// Debian's busybox-static with its applets in `/bin`, a `/tmp`, and the users root and nobody. Without
    /// that package, it [skips](crate::skip) the test.
    pub fn busybox() -> Option<Layer> {
        let listed = Command::new(BUSYBOX).arg("--list").output().ok();
        let Some(listed) = listed.filter(|_| libraries(Path::new(BUSYBOX)).is_empty()) else {
            crate::skip("Debian's busybox-static");
            return None;
        };
        let base = (Layer::new().dir("tmp").mode(0o1777).dir("root").mode(0o700).dir("etc"))
            .file("etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n")
            .file("etc/group", "root:x:0:\nnogroup:x:65534:\n")
            .dir("bin")
            .host_file("bin/busybox", BUSYBOX);
        let applets = String::from_utf8(listed.stdout).unwrap();
        let applets = applets.lines().filter(|applet| *applet != "busybox");
        Some(applets.fold(base, |layer, applet| layer.symlink(&format!("bin/{applet}"), "busybox")))
    }

    /// Adds a file of mode 0644. Like every entry, it is root's until [`Layer::owner`] says otherwise.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Layer {
        self.add(EntryType::Regular, path, content.as_ref(), 0o644)
    }

    /// Adds a directory of mode 0755.
    pub fn dir(self, path: &str) -> Layer {
        self.add(EntryType::Directory, path, b"", 0o755)
    }

    /// Adds a symbolic link.
    pub fn symlink(self, path: &str, target: &str) -> Layer {
        self.add(EntryType::Symlink, path, target.as_bytes(), 0o777)
    }

    /// Adds a hard link to `target`, a path from the root.
    pub fn hard_link(self, path: &str, target: &str) -> Layer {
        self.add(EntryType::Link, path, target.as_bytes(), 0o644)
    }

    /// Adds a named pipe.
    pub fn fifo(self, path: &str) -> Layer {
        self.add(EntryType::Fifo, path, b"", 0o644)
    }

    /// Adds a character device.
    pub fn device(self, path: &str) -> Layer {
        self.add(EntryType::Char, path, b"", 0o666)
    }

    /// Deletes `path` from the lower layers.
    pub fn whiteout(self, path: &str) -> Layer {
        let (dir, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        self.file(&format!("{dir}.wh.{name}"), "")
    }

    /// Hides what the lower layers have in `dir`.
    pub fn opaque(self, dir: &str) -> Layer {
        self.file(&format!("{dir}/.wh..wh..opq"), "")
    }

    /// Adds a copy of one of this host's files, with its mode.
    pub fn host_file(self, path: &str, from: impl AsRef<Path>) -> Layer {
        let mode = fs::metadata(&from).unwrap().permissions().mode() & 0o7777;
        self.file(path, fs::read(from).unwrap()).mode(mode)
    }

    /// Adds one of this host's programs at `path`, and its shared libraries where this host has them.
    pub fn host_program(self, path: &str, from: impl AsRef<Path>) -> Layer {
        let copy = |layer: Layer, library: &String| layer.host_file(library.trim_start_matches('/'), library);
        libraries(from.as_ref()).iter().fold(self, copy).host_file(path, from)
    }

    /// Sets the owner of the last entry.
    pub fn owner(self, uid: u32, gid: u32) -> Layer {
        self.change(|item| item.owner = (uid, gid))
    }

    /// Sets the mode of the last entry.
    pub fn mode(self, mode: u32) -> Layer {
        self.change(|item| item.mode = mode)
    }

    /// Sets when the last entry was modified.
    pub fn mtime(self, mtime_s: u64) -> Layer {
        self.change(|item| item.mtime_s = mtime_s)
    }

    /// Gives the last entry an extended attribute.
    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Layer {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    /// Gives the last entry a PAX record.
    pub fn pax(self, key: &str, value: impl AsRef<[u8]>) -> Layer {
        self.change(|item| item.records.push((key.into(), value.as_ref().into())))
    }

    /// The layer as a plain tar.
    pub fn tar(&self) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for item in &self.items {
            let is_link = matches!(item.kind, EntryType::Link | EntryType::Symlink);
            let (target, data) = if is_link { (&*item.content, &[][..]) } else { (&[][..], &*item.content) };
            let mut records: Vec<_> = item.records.iter().map(|(key, value)| (&**key, &**value)).collect();
            let mut header = Header::new_ustar();
            let old = header.as_old_mut();
            for (key, field, text) in
                [("path", &mut old.name, item.path.as_bytes()), ("linkpath", &mut old.linkname, target)]
            {
                match field.get_mut(..text.len()) {
                    Some(field) => field.copy_from_slice(text),
                    None => records.push((key, text)),
                }
            }
            header.set_entry_type(item.kind);
            header.set_size(data.len() as u64);
            header.set_uid(item.owner.0.into());
            header.set_gid(item.owner.1.into());
            header.set_mode(item.mode);
            header.set_mtime(item.mtime_s);
            header.set_cksum();
            builder.append_pax_extensions(records).unwrap();
            builder.append(&header, data).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn add(mut self, kind: EntryType, path: &str, content: &[u8], mode: u32) -> Layer {
        let (path, content) = (path.into(), content.into());
        self.items.push(Item { kind, path, content, owner: (0, 0), mode, mtime_s: 1, records: Vec::new() });
        self
    }

    fn change(mut self, change: impl FnOnce(&mut Item)) -> Layer {
        change(self.items.last_mut().expect("an entry comes before its attributes"));
        self
    }
}

fn libraries(program: &Path) -> Vec<String> {
    let listed = String::from_utf8(Command::new("ldd").arg(program).output().unwrap().stdout).unwrap();
    listed.split_whitespace().filter(|word| word.starts_with('/')).map(str::to_owned).collect()
}
