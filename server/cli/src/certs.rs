//! `certs`: a cluster's own authority, and the certificates of its nodes and its administrator.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ringkeep_node::ADMINISTRATOR_NAME;
use ringkeep_routing::tls::NODE_NAME;
use serde_json::json;

use crate::args::Certs;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, table};
use crate::settings::read_text;
use crate::staged_file::StagedFile;

const DAY: Duration = Duration::from_secs(24 * 3_600);
const AUTHORITY_DAYS: u32 = 20 * 365;
const MAX_VALID_DAYS: u32 = 10 * 366;

struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

pub fn run(args: Certs, out: Output) -> Result<Exit> {
    if args.valid_for > DAY * MAX_VALID_DAYS {
        return Err(Failure::usage("--valid-for can be 10y at most"));
    }
    if args.dir.to_str().is_some_and(|dir| dir.parse::<IpAddr>().is_ok()) {
        return Err(Failure::usage("the directory comes first: ringkeep certs DIR HOST..."));
    }
    let failed =
        |error| Failure::other(format!("cannot make certificates in {:?}: {error}", args.dir));
    let written = make(&args).map_err(failed)?;
    let expires = humantime::format_rfc3339_seconds(SystemTime::now() + args.valid_for).to_string();
    let path = |name: &String| args.dir.join(name).display().to_string();
    let rows = written.iter().map(|(name, purpose)| vec![path(name), purpose.clone()]);
    let text = format!(
        "{}\n\nThe new certificates expire at {expires}.",
        table(&["DIRECTORY", "FOR"], rows)
    );
    let directories: Vec<_> = written.iter().map(|(name, _)| path(name)).collect();
    out.result(&json!({ "directories": directories, "expires": expires }), text)
        .map(|()| Exit::Done)
}

/// Returns each directory that it wrote, and what that is for.
fn make(args: &Certs) -> io::Result<Vec<(String, String)>> {
    let (dir, mut written) = (&args.dir, Vec::new());
    let home = dir.join("authority");
    if !home.join("ca.pem").exists() {
        if ["ca.pem", "client", "admin"].iter().any(|name| dir.join(name).exists()) {
            let message = "it has certificates but not their authority/; put that back, or name a new directory for a new authority";
            return Err(io::Error::other(message));
        }
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = authority_params(&key).self_signed(&key).map_err(io::Error::other)?;
        // The certificate goes last, as it marks the authority as made.
        write(&home, &[("ca.key", &key.serialize_pem()), ("ca.pem", &certificate.pem())])?;
        written.push((
            "authority".into(),
            "a NEW authority, which no existing cluster trusts; keep it off the nodes".into(),
        ));
    }
    let read = |name| {
        read_text(&home.join(name)).map_err(|e| io::Error::other(format!("authority/{name}: {e}")))
    };
    let key = KeyPair::from_pem(&read("ca.key")?)
        .map_err(|_| io::Error::other("authority/ca.key holds no key"))?;
    let authority = Authority {
        certificate: read("ca.pem")?,
        issuer: Issuer::new(authority_params(&key), key),
    };

    write(&dir.join("client"), &[("ca.pem", &authority.certificate)])?;
    written.push(("client".into(), "--tls-dir of clients, with a user's password".into()));
    if args.admin || !dir.join("admin/cert.pem").exists() {
        authority.issue(
            &dir.join("admin"),
            vec![ADMINISTRATOR_NAME.into()],
            vec![ClientAuth],
            args.valid_for,
        )?;
        written
            .push(("admin".into(), "--tls-dir of the administrator, who may do anything".into()));
    }
    for host in &args.hosts {
        let always = [NODE_NAME, "localhost", "127.0.0.1"].map(String::from);
        let mut names = [std::slice::from_ref(host), &args.also, &always].concat();
        names[1..].sort();
        names.dedup();
        let name = format!("node-{host}");
        authority.issue(&dir.join(&name), names, vec![ServerAuth, ClientAuth], args.valid_for)?;
        written.push((name, format!("--tls-dir of the node on {host}")));
    }
    Ok(written)
}

/// They follow from the key alone, so that later certificates name the same issuer.
fn authority_params(key: &KeyPair) -> CertificateParams {
    let mut params = CertificateParams::default();
    let id: String =
        params.key_identifier(key).iter().take(4).map(|byte| format!("{byte:02x}")).collect();
    describe(&mut params, &format!("Ringkeep authority {id}"), DAY * AUTHORITY_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn describe(params: &mut CertificateParams, name: &str, life: Duration) {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // From yesterday, for machines whose clocks are behind.
    (params.not_before, params.not_after) =
        ((SystemTime::now() - DAY).into(), (SystemTime::now() + life).into());
}

impl Authority {
    fn issue(
        &self,
        dir: &Path,
        names: Vec<String>,
        uses: Vec<ExtendedKeyUsagePurpose>,
        life: Duration,
    ) -> io::Result<()> {
        let mut params = CertificateParams::new(names.clone()).map_err(io::Error::other)?;
        describe(&mut params, &format!("Ringkeep {:.50}", names[0]), life);
        (params.extended_key_usages, params.key_usages) =
            (uses, vec![KeyUsagePurpose::DigitalSignature]);
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?.pem();
        write(
            dir,
            &[
                ("ca.pem", &self.certificate),
                ("key.pem", &key.serialize_pem()),
                ("cert.pem", &certificate),
            ],
        )
    }
}

fn write(dir: &Path, files: &[(&str, &String)]) -> io::Result<()> {
    dir.parent().map_or(Ok(()), fs::create_dir_all)?;
    let has_key = files.iter().any(|(name, _)| name.contains("key"));
    DirBuilder::new().recursive(true).mode(if has_key { 0o700 } else { 0o755 }).create(dir)?;
    files.iter().try_for_each(|(name, text)| {
        // While an authority is being replaced, this file lists the other one too.
        if *name == "ca.pem"
            && read_text(&dir.join(name)).is_ok_and(|trusted| trusted.contains(*text))
        {
            return Ok(());
        }
        let mut staged = StagedFile::beside(&dir.join(name))?;
        // A certificate is no secret, and applications that run as other users need it.
        if !name.contains("key") {
            staged.file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        }
        staged.file.write_all(text.as_bytes())?;
        staged.publish()
    })
}
