//! A small file system that really fills: a tmpfs, in a mount namespace of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub struct Volume {
    /// Keeps the namespace until its standard input ends.
    holder: Child,
    /// As this process and its children reach it.
    pub path: PathBuf,
}

impl Volume {
    pub fn mount(at: &Path, bytes: u64) -> Self {
        fs::create_dir(at).unwrap();
        let script = r#"mount -t tmpfs -o "size=$1" tmpfs "$0" && echo && exec cat"#;
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", script]).arg(at).arg(bytes.to_string());
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let is_mounted = BufReader::new(holder.stdout.take().unwrap()).lines().next().is_some();
        assert!(is_mounted, "this needs user namespaces");
        Self { path: format!("/proc/{}/root{}", holder.id(), at.display()).into(), holder }
    }

    /// Takes all that is free, as another program might.
    pub fn fill(&self) {
        let mut file =
            File::options().create(true).append(true).open(self.path.join("other")).unwrap();
        let error = std::iter::repeat_with(|| file.write_all(&[1; 64 << 10])).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        fs::remove_file(self.path.join("other")).unwrap();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = self.holder.wait();
    }
}
