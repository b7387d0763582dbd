//! Who owns the files and folders that podpath makes. Under sudo that is the user who ran sudo, and not root.

pub use platform::*;

#[cfg(unix)]
mod platform {
    use std::{
        env,
        fs::{self, DirBuilder, File, OpenOptions},
        io,
        os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown, lchown},
        path::Path,
    };

    const ROOT: u32 = 0;

    struct SudoUser {
        uid: u32,
        gid: Option<u32>,
    }

    fn sudo_user() -> Option<SudoUser> {
        let number = |variable| env::var(variable).ok()?.parse().ok();
        Some(SudoUser { uid: number("SUDO_UID")?, gid: number("SUDO_GID") })
    }

    pub fn private_file_options() -> OpenOptions {
        let mut options = File::options();
        options.mode(0o600);
        options
    }

    /// Gives the user who ran sudo a file that podpath has just created, in `folder`. Returns false if the file stays root's.
    ///
    /// It stays root's where it replaces another's file in another's folder, so that `--force` cannot make
    /// `/etc/passwd` the user's. The owner is changed through the descriptor, so no symlink is followed.
    pub fn hand_over_file(file: &File, replaced: Option<&Path>, folder: &Path) -> bool {
        let Some(user) = sudo_user() else { return true };
        // `sudo -u` asks for another owner.
        if user.uid == ROOT || file.metadata().is_ok_and(|new| new.uid() != ROOT) {
            return true;
        }
        let replaces_anothers =
            replaced.is_some_and(|path| fs::symlink_metadata(path).is_ok_and(|old| old.uid() != user.uid));
        let owns_folder = fs::metadata(folder).is_ok_and(|folder| folder.uid() == user.uid);
        if replaces_anothers && !owns_folder {
            return false;
        }
        fchown(file, Some(user.uid), user.gid).is_ok()
    }

    /// Fails if anything has that name, so only a new folder is ever handed over.
    pub fn create_private_folder(path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(path)?;
        let new = fs::symlink_metadata(path)?;
        if let Some(user) = sudo_user()
            && new.is_dir()
            && new.uid() == ROOT
        {
            // Some file systems have no owners. The files in the folder then report that they stay root's.
            let _ = lchown(path, Some(user.uid), user.gid);
        }
        Ok(())
    }
}

/// Elsewhere a new file inherits its folder's permissions, and there is no sudo.
#[cfg(not(unix))]
mod platform {
    use std::{
        fs::{self, File, OpenOptions},
        io,
        path::Path,
    };

    pub fn private_file_options() -> OpenOptions {
        File::options()
    }

    pub fn hand_over_file(_file: &File, _replaced: Option<&Path>, _folder: &Path) -> bool {
        true
    }

    pub fn create_private_folder(path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }
}
