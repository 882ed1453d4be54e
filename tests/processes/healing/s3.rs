//! A real S3 server, SeaweedFS, which checks signatures and is killed when dropped. Ringkeep reaches
//! it over TLS, as it would AWS, and the tests look in without.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::process::Child;

use crate::harness::{BINARY, Cluster, Output, output_of, reserve_port, ringkeep, until};

const HOUR: Duration = Duration::from_secs(3_600);

pub struct S3 {
    bucket: Bucket,
    credentials: Credentials,
    pub variables: Vec<(&'static str, String)>,
    _child: Child,
    _dir: TempDir,
    _ports: Vec<TcpSocket>,
}

impl S3 {
    /// With the bucket `backups`.
    pub async fn start() -> Self {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let identities = r#"{"identities": [{"name": "test", "actions": ["Admin"],
            "credentials": [{"accessKey": "key", "secretKey": "secret"}]}]}"#;
        fs::write(dir.path().join("s3.json"), identities).unwrap();
        let mut server = tokio::process::Command::new("weed");
        server.args([
            "server",
            "-s3",
            "-s3.config=s3.json",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]);
        server.args([
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=32",
        ]);
        server.args(["-s3.port.iceberg=0"]);
        let ports = Vec::from_iter((0..9).map(|_| reserve_port()));
        let mut numbers = ports.iter().map(|port| port.local_addr().unwrap().port());
        let endpoint = format!("http://{}", ports[0].local_addr().unwrap());
        for part in ["s3", "master", "volume", "filer"] {
            for flag in ["port", "port.grpc"] {
                server.arg(format!("-{part}.{flag}={}", numbers.next().unwrap()));
            }
        }
        let (certs, tls_port) = (dir.path().join("certs"), numbers.next().unwrap());
        ringkeep(&["certs", certs.to_str().unwrap(), "localhost"]).succeeded();
        server.arg(format!("-s3.port.https={tls_port}")).args([
            "-s3.cert.file=certs/node-localhost/cert.pem",
            "-s3.key.file=certs/node-localhost/key.pem",
        ]);
        server.current_dir(&dir).stdout(Stdio::null()).stderr(Stdio::null());
        let child = server.kill_on_drop(true).spawn().expect("weed on PATH");

        let bucket =
            Bucket::new(endpoint.parse().unwrap(), UrlStyle::Path, "backups", "us-east-1").unwrap();
        let credentials = Credentials::new("key", "secret");
        let create = bucket.create_bucket(&credentials).sign(HOUR);
        until("the bucket is made", async || agent().put(create.as_str()).send_empty().is_ok())
            .await;
        let variables = vec![
            ("AWS_ENDPOINT_URL", format!("https://localhost:{tls_port}")),
            ("AWS_CA_BUNDLE", certs.join("client/ca.pem").display().to_string()),
            ("AWS_ACCESS_KEY_ID", "key".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
        ];
        Self { bucket, credentials, variables, _child: child, _dir: dir, _ports: ports }
    }

    fn get_text(&self, mut list: ListObjectsV2<'_>, query: Option<&'static str>) -> String {
        if let Some(query) = query {
            list.query_mut().remove("list-type");
            list.query_mut().insert(query, "");
        }
        agent().get(list.sign(HOUR).as_str()).call().unwrap().body_mut().read_to_string().unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let listed = self.get_text(self.bucket.list_objects_v2(Some(&self.credentials)), None);
        ListObjectsV2::parse_response(&listed)
            .unwrap()
            .contents
            .into_iter()
            .map(|o| o.key)
            .collect()
    }

    /// Those that have neither ended nor been aborted.
    pub fn uploads(&self) -> usize {
        let listed =
            self.get_text(self.bucket.list_objects_v2(Some(&self.credentials)), Some("uploads"));
        assert!(listed.contains("ListMultipartUploadsResult"), "{listed}");
        listed.matches("<UploadId>").count()
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        let url = self.bucket.get_object(Some(&self.credentials), name).sign(HOUR);
        let mut response = agent().get(url.as_str()).call().unwrap();
        response.body_mut().with_config().limit(u64::MAX).read_to_vec().unwrap()
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        let url = self.bucket.put_object(Some(&self.credentials), name).sign(HOUR);
        agent().put(url.as_str()).send(bytes).unwrap();
    }

    pub fn command(&self, cluster: &Cluster, args: &[&str]) -> Output {
        output_of(self.prepare(cluster).args(args))
    }

    pub fn prepare(&self, cluster: &Cluster) -> Command {
        let mut command = Command::new(BINARY);
        command
            .env_clear()
            .envs(self.variables.clone())
            .env("RINGKEEP_ENDPOINTS", cluster.endpoints());
        command
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().new_agent()
}
