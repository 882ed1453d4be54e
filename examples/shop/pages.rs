//! The shop's pages and forms.

use axum::extract::{Form, Path, State};
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use html_escape::encode_text;
use ringkeep_client::Sessions;
use serde::Deserialize;
use tower_sessions::Session;

use crate::catalog::Catalog;
use crate::database::Product;

const USER: &str = "user_id";

pub fn router(catalog: Catalog, sessions: Sessions) -> Router {
    Router::new()
        .route("/", get(front))
        .route("/products/{id}", get(product))
        .route("/products/{id}/buy", post(buy))
        .route("/login", post(log_in))
        .route("/logout", post(log_out))
        .route("/logout-everywhere", post(log_out_everywhere))
        .route("/stats", get(stats))
        .layer(Extension(sessions))
        .with_state(catalog)
}

struct Failure(StatusCode, String);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, error.into().to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

fn no_such_product() -> Failure {
    Failure(StatusCode::NOT_FOUND, "There is no such product.".into())
}

fn button(action: &str, label: &str) -> String {
    format!("<form method=post action={action}><button>{label}</button></form>")
}

async fn page(session: &Session, body: String) -> Result<Html<String>, Failure> {
    let account = match session.get::<String>(USER).await? {
        Some(user) => {
            let buttons = button("/logout", "Log out") + &button("/logout-everywhere", "Log out everywhere");
            format!("<p>Logged in as {}</p>{buttons}", encode_text(&user))
        }
        None => "<form method=post action=/login><label>Name <input name=name required></label> <button>Log in</button></form>".into(),
    };
    Ok(Html(format!(
        "<!doctype html><title>Shop</title><h1><a href=/>Shop</a></h1>{account}{body}"
    )))
}

async fn front(State(catalog): State<Catalog>, session: Session) -> Result<Html<String>, Failure> {
    let line = |Product { id, name, price, stock }| {
        format!("<li><a href=/products/{id}>{}</a>: €{price}, {stock} left", encode_text(&name))
    };
    let lines: String = catalog.products().await?.into_iter().map(line).collect();
    page(&session, format!("<ul>{lines}</ul>")).await
}

async fn product(
    State(catalog): State<Catalog>,
    Path(id): Path<u32>,
    session: Session,
) -> Result<Html<String>, Failure> {
    let Product { name, price, stock, .. } =
        catalog.product(id).await?.ok_or_else(no_such_product)?;
    let buy = button(&format!("/products/{id}/buy"), "Buy");
    page(&session, format!("<h2>{}</h2><p>€{price}, {stock} left</p>{buy}", encode_text(&name)))
        .await
}

async fn buy(
    State(catalog): State<Catalog>,
    Path(id): Path<u32>,
    session: Session,
) -> Result<Redirect, Failure> {
    if session.get_value(USER).await?.is_none() {
        return Err(Failure(StatusCode::FORBIDDEN, "Log in first.".into()));
    }
    catalog.product(id).await?.ok_or_else(no_such_product)?;
    match catalog.sell(id).await? {
        true => Ok(Redirect::to(&format!("/products/{id}"))),
        false => Err(Failure(StatusCode::CONFLICT, "There is none left.".into())),
    }
}

#[derive(Deserialize)]
struct Login {
    name: String,
}

/// A real shop would check a password first.
async fn log_in(session: Session, Form(login): Form<Login>) -> Result<Redirect, Failure> {
    if !(1..=100).contains(&login.name.chars().count()) {
        return Err(Failure(StatusCode::BAD_REQUEST, "A name has 1 to 100 characters.".into()));
    }
    session.cycle_id().await?;
    session.insert(USER, login.name).await?;
    Ok(Redirect::to("/"))
}

async fn log_out(session: Session) -> Result<Redirect, Failure> {
    session.flush().await?;
    Ok(Redirect::to("/"))
}

async fn log_out_everywhere(
    Extension(sessions): Extension<Sessions>,
    session: Session,
) -> Result<Redirect, Failure> {
    if let Some(user) = session.get::<String>(USER).await? {
        sessions.log_out_everywhere(user).await?;
    }
    log_out(session).await
}

async fn stats(State(catalog): State<Catalog>) -> String {
    format!("{:#?}\n", catalog.cache.stats())
}
