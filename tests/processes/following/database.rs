//! A real database server, with TLS, in a temporary directory. It is killed when dropped.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use mysql_async::prelude::Queryable;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use crate::harness::{output_of, reserve_port, ringkeep, until, until_some};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    /// A version from 15 to 17.
    Postgres,
    /// The first version that publishes generated columns, or a later one.
    Postgres18,
    Mariadb,
    Mysql,
}

impl Product {
    pub fn is_postgres(self) -> bool {
        matches!(self, Self::Postgres | Self::Postgres18)
    }

    /// The first directory on PATH with this PostgreSQL's programs.
    fn postgres_directory(self) -> PathBuf {
        let versions = if self == Self::Postgres { 15..18 } else { 18..u32::MAX };
        let has_it = |directory: &PathBuf| {
            let output = Command::new(directory.join("postgres")).arg("--version").output();
            let text = output.map(|output| output.stdout).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let major =
                text.split(|c: char| !c.is_ascii_digit()).find_map(|part| part.parse().ok());
            major.is_some_and(|major| versions.contains(&major))
        };
        let found = env::split_paths(&env::var_os("PATH").unwrap_or_default()).find(has_it);
        found
            .unwrap_or_else(|| panic!("PATH has no server for {self:?}; see `tests/faults --help`"))
    }
}

/// It has a database `shop`, and a user `follower` with no rights.
pub struct Database {
    pub product: Product,
    pub port: u16,
    server: Option<Child>,
    dir: TempDir,
    _reserved: TcpSocket,
}

/// An administrator's connection.
pub enum Sql {
    Postgres(tokio_postgres::Client),
    Mysql(mysql_async::Conn),
}

impl Database {
    pub async fn start(product: Product) -> Self {
        let (dir, reserved) = (TempDir::new().unwrap(), reserve_port());
        let port = reserved.local_addr().unwrap().port();
        let mut database = Self { product, port, server: None, dir, _reserved: reserved };
        let root = database.dir.path().to_str().unwrap();
        ringkeep(&["certs", root, "localhost"]).succeeded();
        if rustix::process::geteuid().is_root() {
            output_of(Command::new("chown").args(["-R", "nobody", root])).succeeded();
        }
        output_of(&mut database.command(&match product {
            Product::Postgres | Product::Postgres18 => format!("initdb -D {root}/data -U root -A trust -E UTF8 --no-sync --no-locale"),
            Product::Mariadb => format!("mariadb-install-db --no-defaults --datadir={root}/data --skip-test-db --auth-root-authentication-method=normal"),
            Product::Mysql => format!("mysqld --no-defaults --datadir={root}/data --initialize-insecure"),
        }))
        .succeeded();
        if product.is_postgres() {
            // With `md5`, the server uses SCRAM for each password that is stored for it.
            let rules = "host all root 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 md5\n";
            fs::write(format!("{root}/data/pg_hba.conf"), rules).unwrap();
        }
        let mut sql =
            database.restart_in(if product.is_postgres() { "postgres" } else { "mysql" }).await;
        sql.run("CREATE DATABASE shop").await;
        sql.run(match product {
            Product::Postgres | Product::Postgres18 => "CREATE USER follower PASSWORD 's@cret'",
            _ => "CREATE USER follower IDENTIFIED BY 's@cret' REQUIRE SSL",
        })
        .await;
        database
    }

    /// The servers refuse to run as root. They may still read, since their own files may be in root's home.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("setpriv");
        if rustix::process::geteuid().is_root() {
            command.args([
                "--reuid",
                "nobody",
                "--inh-caps",
                "+dac_read_search",
                "--ambient-caps",
                "+dac_read_search",
            ]);
        }
        let mut words = line.split_whitespace();
        let directory = self.product.is_postgres().then(|| self.product.postgres_directory());
        let program = directory.unwrap_or_default().join(words.next().unwrap());
        command.args(["--pdeathsig", "KILL", "--"]).arg(program).args(words).current_dir(&self.dir);
        command
    }

    pub fn authority(&self) -> PathBuf {
        self.dir.path().join("client/ca.pem")
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }

    pub async fn shut_down(&mut self) {
        let server = self.server.as_mut().unwrap();
        // After SIGTERM, PostgreSQL would wait for its clients to leave.
        let signal = if self.product.is_postgres() { Signal::INT } else { Signal::TERM };
        kill_process(Pid::from_child(server), signal).unwrap();
        until("the database to stop", async || server.try_wait().unwrap().is_some()).await;
        self.server = None;
    }

    /// Kills it first, if it runs.
    pub async fn restart(&mut self) -> Sql {
        self.restart_in("shop").await
    }

    async fn restart_in(&mut self, name: &str) -> Sql {
        self.kill();
        let (root, port) = (self.dir.path().display().to_string(), self.port);
        let (cert, key) =
            (format!("{root}/node-localhost/cert.pem"), format!("{root}/node-localhost/key.pem"));
        let common = format!(
            "--no-defaults --datadir={root}/data --bind-address=127.0.0.1 --port={port} --socket={root}/socket --tmpdir={root} \
             --ssl-cert={cert} --ssl-key={key} --log-bin=binlog --server-id=1"
        );
        let line = match self.product {
            // Its settings differ from the usual ones in all that spells a value.
            Product::Postgres | Product::Postgres18 => format!(
                "postgres -D {root}/data -h 127.0.0.1 -p {port} -k {root} --wal_level=logical --ssl=on --ssl_cert_file={cert} \
                 --ssl_key_file={key} --datestyle=German --timezone=Asia/Tokyo --bytea_output=escape"
            ),
            Product::Mariadb => format!(
                "mariadbd {common} --binlog-format=ROW --binlog-row-metadata=FULL --sync-binlog=1"
            ),
            Product::Mysql => format!(
                "mysqld {common} --mysqlx=OFF --gtid-mode=ON --enforce-gtid-consistency --binlog-row-metadata=FULL"
            ),
        };
        until_some("the database to start", async || {
            // PostgreSQL gives up while the children of the last one are still ending.
            if self.server.as_mut().is_none_or(|server| server.try_wait().unwrap().is_some()) {
                let log = File::options()
                    .create(true)
                    .append(true)
                    .open(self.dir.path().join("log"))
                    .unwrap();
                self.server = Some(
                    self.command(&line)
                        .stdout(log.try_clone().unwrap())
                        .stderr(log)
                        .spawn()
                        .unwrap(),
                );
            }
            Sql::connect(self.product, port, name).await
        })
        .await
    }

    pub async fn connect(&self) -> Sql {
        Sql::connect(self.product, self.port, "shop").await.unwrap()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            log.lines()
                .skip(log.lines().count().saturating_sub(8))
                .for_each(|line| eprintln!("database: {line}"));
        }
    }
}

impl Sql {
    pub async fn connect(product: Product, port: u16, name: &str) -> Option<Self> {
        if product.is_postgres() {
            let (client, connection) =
                tokio_postgres::connect(&format!("postgres://root@127.0.0.1:{port}/{name}"), NoTls)
                    .await
                    .ok()?;
            tokio::spawn(connection);
            return Some(Self::Postgres(client));
        }
        let url = format!("mysql://root@127.0.0.1:{port}/{name}?prefer_socket=false");
        mysql_async::Conn::from_url(url).await.ok().map(Self::Mysql)
    }

    /// The first value of the first row.
    pub async fn try_ask(&mut self, statement: &str) -> Result<Option<String>, String> {
        match self {
            Self::Postgres(client) => {
                let messages =
                    client.simple_query(statement).await.map_err(|error| format!("{error:?}"))?;
                Ok(messages.into_iter().find_map(|message| match message {
                    SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
                    _ => None,
                }))
            }
            Self::Mysql(conn) => {
                let row: Option<mysql_async::Row> =
                    conn.query_first(statement).await.map_err(|error| error.to_string())?;
                Ok(row.and_then(|row| row.get::<Option<String>, _>(0).flatten()))
            }
        }
    }

    /// Runs statements that have `;` between them, one by one. Returns the last one's value.
    pub async fn run(&mut self, statements: &str) -> Option<String> {
        let mut last = None;
        for statement in statements.split(';').map(str::trim).filter(|text| !text.is_empty()) {
            last = self
                .try_ask(statement)
                .await
                .unwrap_or_else(|error| panic!("{statement}: {error}"));
        }
        last
    }
}
