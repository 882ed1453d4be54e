//! Hashes passwords and checks them. A hash is slow on purpose, so few run at once, and a password
//! that was right once is known again without one.

use argon2::password_hash::{PasswordHash, SaltString};
use argon2::{ARGON2ID_IDENT, Argon2, Params, PasswordHasher, PasswordVerifier};
use ring::digest::{Context, SHA256};
use ringkeep_proto::limits::MAX_USERS;
use ringkeep_proto::v1::{Error, ErrorCode};
use tokio::sync::Semaphore;

/// Each takes 19 MiB.
static RUNNING: Semaphore = Semaphore::const_new(2);
static WAITING: Semaphore = Semaphore::const_new(1_024);
/// For a hash made elsewhere.
const MAX_HASH_KIB: u32 = 64 << 10;
const MAX_HASH_PASSES: u32 = 10;
const MAX_HASH_BYTES: usize = 256;

pub struct Passwords {
    /// Digests of a stored hash with a password that fits it.
    accepted: quick_cache::sync::Cache<[u8; 32], ()>,
}

fn busy() -> Error {
    Error::new(ErrorCode::Busy, "the node is checking too many passwords; try again")
}

/// Runs `work` in its turn, unless `known` has the answer by then.
async fn in_turn<T: Send + 'static>(
    known: impl Fn() -> Option<T>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let _waiting = WAITING.try_acquire().map_err(|_| busy())?;
    let running = RUNNING.acquire().await.map_err(|_| busy())?;
    if let Some(answer) = known() {
        return Ok(answer);
    }
    // The turn goes with the work, which outlives a caller that hangs up.
    tokio::task::spawn_blocking(move || (work(), running).0).await.map_err(|_| busy())
}

fn hash_with(password: &[u8], salt: &[u8; 16]) -> String {
    let salt = SaltString::encode_b64(salt).expect("16 bytes fit a salt");
    Argon2::default().hash_password(password, &salt).expect("the defaults are valid").to_string()
}

pub async fn hash(password: String) -> Result<String, Error> {
    let mut salt = [0; 16];
    getrandom::fill(&mut salt)
        .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))?;
    in_turn(|| None, move || hash_with(password.as_bytes(), &salt)).await
}

pub fn validate_hash(text: &str) -> Result<(), Error> {
    let hash =
        PasswordHash::new(text).ok().filter(|h| h.algorithm == ARGON2ID_IDENT && h.hash.is_some());
    match hash.and_then(|hash| Params::try_from(&hash).ok()) {
        Some(cost)
            if cost.m_cost() <= MAX_HASH_KIB
                && cost.t_cost() <= MAX_HASH_PASSES
                && text.len() <= MAX_HASH_BYTES =>
        {
            Ok(())
        }
        _ => Err(Error::invalid(
            "a hash must be Argon2id as a PHC string, of at most 64 MiB and 10 passes",
        )),
    }
}

impl Passwords {
    pub fn new() -> Self {
        Self { accepted: quick_cache::sync::Cache::new(2 * MAX_USERS) }
    }

    /// An unknown user, who has no hash, takes as long to refuse as a wrong password.
    pub async fn verify(&self, stored: Option<&str>, password: &[u8]) -> Result<bool, Error> {
        let mut digest = Context::new(&SHA256);
        [stored.unwrap_or_default().as_bytes(), &[0], password]
            .iter()
            .for_each(|part| digest.update(part));
        let digest: [u8; 32] = digest.finish().as_ref().try_into().expect("SHA-256 has 32 bytes");
        let known = || self.accepted.get(&digest).map(|()| true);
        if known().is_some() {
            return Ok(true);
        }
        let (stored, password) = (stored.map(str::to_owned), password.to_vec());
        let fits = in_turn(known, move || match stored.as_deref().map(PasswordHash::new) {
            Some(Ok(hash)) => Argon2::default().verify_password(&password, &hash).is_ok(),
            _ => std::hint::black_box(hash_with(&password, &[0; 16])).is_empty(),
        });
        let fits = fits.await?;
        if fits {
            self.accepted.insert(digest, ());
        }
        Ok(fits)
    }
}
