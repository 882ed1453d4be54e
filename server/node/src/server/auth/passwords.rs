//! Hashes passwords and checks them. A hash is slow on purpose, so few run at once, and a password
//! that was right once is known again without one.

use argon2::password_hash::{PasswordHash, SaltString};
use argon2::{ARGON2ID_IDENT, Argon2, Params, PasswordHasher, PasswordVerifier};
use ring::digest::{Context, SHA256};
use ringkeep_proto::limits::MAX_USERS;
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::panics::{Panicked, contain};
use tokio::sync::{Mutex, Semaphore};

/// Each takes 19 MiB.
static RUNNING: Semaphore = Semaphore::const_new(2);
/// For a hash made elsewhere.
const MAX_HASH_KIB: u32 = 64 << 10;
const MAX_HASH_PASSES: u32 = 10;
const MAX_HASH_BYTES: usize = 256;

pub struct Passwords {
    /// Digests of a stored hash with a password that fits it.
    accepted: quick_cache::sync::Cache<[u8; 32], ()>,
}

/// Runs `work` in its turn, unless `known` has the answer by then.
async fn in_turn<T: Send + 'static>(
    known: impl Fn() -> Option<T>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let running = RUNNING.acquire().await.map_err(|_| Error::stopping())?;
    if let Some(answer) = known() {
        return Ok(answer);
    }
    // The turn goes with the work, which outlives a caller that hangs up.
    let done = tokio::task::spawn_blocking(move || (contain(work), running).0).await;
    done.map_err(|_| Error::stopping())?.map_err(Panicked::refusal)
}

fn hash_with(password: &[u8], salt: &[u8; 16]) -> String {
    let salt = SaltString::encode_b64(salt).expect("16 bytes fit a salt");
    Argon2::default().hash_password(password, &salt).expect("the defaults are valid").to_string()
}

fn fits(hash: &str, password: &[u8]) -> bool {
    PasswordHash::new(hash)
        .is_ok_and(|hash| Argon2::default().verify_password(password, &hash).is_ok())
}

/// Keeps the `known` hash if it fits, since a new one would end the user's logins.
pub async fn hash(password: String, known: Option<String>) -> Result<String, Error> {
    let mut salt = [0; 16];
    getrandom::fill(&mut salt)
        .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))?;
    in_turn(
        || None,
        move || {
            let known = known.filter(|known| fits(known, password.as_bytes()));
            known.unwrap_or_else(|| hash_with(password.as_bytes(), &salt))
        },
    )
    .await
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

    /// An unknown user, who has no hash, takes as long to refuse as a wrong password. A connection
    /// has one `turn`, so it is ahead of any other by one hash at most.
    pub async fn verify(
        &self,
        stored: Option<&str>,
        password: &[u8],
        turn: &Mutex<()>,
    ) -> Result<bool, Error> {
        let mut digest = Context::new(&SHA256);
        [stored.unwrap_or_default().as_bytes(), &[0], password]
            .iter()
            .for_each(|part| digest.update(part));
        let digest: [u8; 32] = digest.finish().as_ref().try_into().expect("SHA-256 has 32 bytes");
        let known = || self.accepted.get(&digest).map(|()| true);
        if known().is_some() {
            return Ok(true);
        }
        let _turn = turn.lock().await;
        let (stored, password) = (stored.map(str::to_owned), password.to_vec());
        let check = move || match stored {
            Some(hash) => fits(&hash, &password),
            None => std::hint::black_box(hash_with(&password, &[0; 16])).is_empty(),
        };
        let is_right = in_turn(known, check).await?;
        if is_right {
            self.accepted.insert(digest, ());
        }
        Ok(is_right)
    }
}
