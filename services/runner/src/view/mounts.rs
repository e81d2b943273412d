//! Turns a view into bubblewrap's arguments.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use redoubt_init::protocol::{
    CONTAINER_INIT as INIT, FIRST_FILE_FD, FileSource, Idmap, Jail, Staged, staged_path,
};

use super::{Place, View};
use crate::host::Host;

/// With a dot in it, git can make up an address and commit with no configuration.
const HOST_NAME: &str = "sandbox.redoubt.invalid";
const ISOLATION: [&str; 9] = [
    "--unshare-all",
    "--unshare-user",
    "--die-with-parent",
    "--cap-drop",
    "ALL",
    "--as-pid-1",
    "--clearenv",
    "--hostname",
    HOST_NAME,
];

/// Where the copy of the programs' settings is. Links lead there from `/etc`.
const SETTINGS: &str = "/.redoubt-etc";

/// What is shown of `/etc` as it is, since none of it is secret. A name that ends in `*` is a prefix.
const ETC: [&str; 19] = [
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "java*",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

struct Builder<'a> {
    jail: Jail,
    view: &'a View,
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8; rename it", path.display()))
}

impl Builder<'_> {
    fn push(&mut self, words: &[&str]) {
        self.jail.args.extend(words.iter().map(ToString::to_string));
    }

    fn forbids_execution(&self, path: &Path) -> bool {
        self.view.no_execute.iter().any(|forbidden| path.starts_with(forbidden))
    }

    /// bubblewrap can neither map ids nor forbid execution, so such mounts are staged for it.
    fn bind(
        &mut self,
        option: &str,
        source: Option<&Path>,
        target: &Path,
        idmap: Idmap,
    ) -> Result<()> {
        let (no_execute, root) = (self.forbids_execution(target), self.jail.drop_to.is_some());
        let source = match source {
            Some(source) if !(no_execute || root && idmap != Idmap::No) => source.to_owned(),
            _ => {
                let idmap = if root { idmap } else { Idmap::No };
                self.jail.staged.push(Staged {
                    source: source.map(Path::to_owned),
                    idmap,
                    no_execute,
                });
                staged_path(self.jail.staged.len() - 1)
            }
        };
        self.push(&[option, text(&source)?, text(target)?]);
        Ok(())
    }

    /// A copy is quicker to make, and to take down, than a mount.
    fn file(&mut self, source: FileSource, target: &str) {
        self.data("--file", source, target)
    }

    fn data(&mut self, option: &str, source: FileSource, target: &str) {
        let fd = FIRST_FILE_FD + self.jail.files.len() as i32;
        self.jail.files.push(source);
        self.push(&[option, &fd.to_string(), target]);
    }

    fn etc(&mut self, user: &str) -> Result<()> {
        let etc = Path::new("/etc");
        let expand = |name: &str| match name.strip_suffix('*') {
            None => vec![etc.join(name)],
            Some(prefix) => (fs::read_dir(etc).into_iter().flatten().flatten())
                .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
                .map(|entry| entry.path())
                .collect(),
        };
        let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let made = self
            .view
            .accounts(user, self.jail.drop_to.map_or(own, |id| (id, id)))
            .into_iter()
            .chain([
                ("/etc/hosts", format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n")),
                ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
            ]);
        let mut taken =
            Vec::from_iter(self.view.places.keys().filter(|it| it.starts_with(etc)).cloned());
        for (target, content) in made {
            self.file(FileSource::Text(content), target);
            taken.push(target.into());
        }
        for path in ETC.into_iter().flat_map(expand) {
            let name = text(&path)?;
            let given =
                path.canonicalize().ok().filter(|real| self.view.is_given(&real.to_string_lossy()));
            match (fs::metadata(&path), given) {
                (_, Some(real)) if real == path => {}
                (_, Some(real)) => self.push(&["--symlink", text(&real)?, name]),
                (Ok(found), _) if found.is_dir() => self.push(&["--ro-bind", name, name]),
                (Ok(_), _) => self.file(FileSource::Copy(path.clone()), name),
                (Err(_), _) => continue,
            }
            taken.push(path);
        }
        // The copy is made for every run, and so cannot leave out what only this one must not see.
        let is_withheld = self
            .view
            .masked
            .iter()
            .any(|masked| masked.starts_with(etc) || etc.starts_with(masked));
        if let Some(settings) = self.view.system_settings.as_ref().filter(|_| !is_withheld) {
            self.bind("--ro-bind", Some(settings.path()), SETTINGS.as_ref(), Idmap::IfPossible)?;
            self.link_settings(settings.path(), "".as_ref(), &taken)?;
        }
        Ok(())
    }

    /// A link costs far less than a mount. A folder that something else is put in must be a real one.
    fn link_settings(&mut self, copy: &Path, folder: &Path, taken: &[PathBuf]) -> Result<()> {
        for entry in super::installation::entries(&copy.join(folder)) {
            let inside = folder.join(entry.file_name());
            let path = Path::new("/etc").join(&inside);
            if taken.iter().any(|own| path.starts_with(own)) {
                continue;
            }
            if taken.iter().any(|own| own.starts_with(&path)) {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    self.link_settings(copy, &inside, taken)?;
                }
                continue;
            }
            self.push(&["--symlink", text(&Path::new(SETTINGS).join(&inside))?, text(&path)?]);
        }
        Ok(())
    }

    fn gpus(&mut self) -> Result<()> {
        for device in &self.view.devices {
            let inside = Path::new("/dev").join(device.file_name().unwrap_or_default());
            self.push(&["--dev-bind", text(device)?, text(&inside)?]);
        }
        // The driver's library looks here to see that its modules are loaded.
        for module in ["/sys/module/nvidia", "/sys/module/nvidia_uvm"]
            .into_iter()
            .filter(|_| !self.view.devices.is_empty())
        {
            self.push(&["--ro-bind-try", module, module]);
        }
        Ok(())
    }

    fn place(&mut self, path: &Path, place: &Place) -> Result<()> {
        match place {
            Place::Host { writable: true, .. } => {
                let copy = self.view.in_copy(path);
                self.bind("--bind", copy.as_deref().or(Some(path)), path, Idmap::Required)?
            }
            Place::Host { granted: true, .. } => {
                self.bind("--ro-bind", Some(path), path, Idmap::IfPossible)?
            }
            Place::Host { .. } => self.bind("--ro-bind", Some(path), path, Idmap::No)?,
            Place::Package(folder) => {
                self.bind("--ro-bind", Some(folder), path, Idmap::IfPossible)?
            }
            Place::Kept(folder) => self.bind("--bind", Some(folder), path, Idmap::Required)?,
            Place::Private if self.forbids_execution(path) || self.view.scratch_bytes.is_some() => {
                self.bind("--bind", None, path, Idmap::No)?
            }
            Place::Private | Place::Masked => self.push(&["--tmpfs", text(path)?]),
            Place::Given(content) => {
                self.data("--ro-bind-data", FileSource::Text(content.to_string()), text(path)?)
            }
            Place::Link(target) => self.push(&["--symlink", text(target)?, text(path)?]),
        }
        Ok(())
    }
}

impl View {
    pub fn jail(&self, host: &Host, cgroups: Vec<PathBuf>, user: &str) -> Result<Jail> {
        let (staged, files, args) = Default::default();
        let jail = Jail {
            cgroups,
            drop_to: host.drop_to,
            scratch_bytes: self.scratch_bytes,
            staged,
            files,
            bubblewrap: host.bubblewrap()?,
            args,
        };
        let mut builder = Builder { jail, view: self };
        builder.push(&ISOLATION);
        builder.push(&["--proc", "/proc", "--dev", "/dev"]);
        builder.gpus()?;
        builder.etc(user)?;
        // Staged for root, since the folder above it is root's alone.
        builder.bind("--ro-bind", Some(&host.init), INIT.as_ref(), Idmap::IfPossible)?;
        for (path, place) in &self.places {
            builder.place(path, place)?;
        }
        if !self.shows(&self.working_directory) {
            builder.push(&["--dir", text(&self.working_directory)?]);
        }
        for (path, _) in self.places.iter().filter(|(_, place)| **place == Place::Masked) {
            builder.push(&["--remount-ro", text(path)?]);
        }
        if self.places.contains_key(Path::new("/dev/shm")) {
            builder.push(&["--remount-ro", "/dev"]);
        }
        builder.push(&["--remount-ro", "/", "--chdir", "/", "--", INIT, "init"]);
        Ok(builder.jail)
    }

    /// Where Landlock allows writing.
    pub fn writable(&self) -> Vec<PathBuf> {
        let writable = |place: &Place| {
            matches!(place, Place::Host { writable: true, .. } | Place::Private | Place::Kept(_))
        };
        let places =
            self.places.iter().filter(|(_, place)| writable(place)).map(|(path, _)| path.clone());
        places.chain(["/dev".into(), "/proc".into()]).collect()
    }

    /// For init to see that each is empty, whoever has mounted it.
    pub fn masks(&self) -> Vec<(PathBuf, Vec<PathBuf>)> {
        let masks = self.places.iter().filter(|it| *it.1 == Place::Masked).map(|it| it.0);
        let inner =
            |mask: &Path| self.places.keys().filter(|it| it.starts_with(mask)).cloned().collect();
        masks.map(|mask| (mask.clone(), inner(mask))).collect()
    }

    /// What init must find at each grant, so that a path swapped since planning is noticed.
    pub fn expected(&self) -> Vec<(PathBuf, u64, u64)> {
        let identity = |(path, place): (&PathBuf, &Place)| match place {
            Place::Host { granted: true, device, inode, .. } if self.in_copy(path).is_none() => {
                Some((path.clone(), *device, *inode))
            }
            _ => None,
        };
        self.places.iter().filter_map(identity).collect()
    }
}
