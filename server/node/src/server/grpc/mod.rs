//! The gRPC port, which lets a client in any language call any node. This file puts every service
//! behind the gate.
//!
//! A client that routes by itself sends batches on one stream, which [`connection`] hands to the
//! core. The unary calls of [`kv`], [`cache`] and [`coordination`] go through the forwarder to the
//! shard's leader, so routing and retries exist once. [`admin`] and [`users`] serve operators, and
//! [`relay`] passes requests on for clients that reach only a proxy.
//!
//! No handler owns replicated state: it reaches the core only by messages, so a panic in one fails
//! only its call. A handler must have the caller's rights checked for the namespaces that its
//! request names.

pub mod admin;
pub mod cache;
pub mod connection;
pub mod coordination;
pub mod kv;
pub mod relay;
pub mod users;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use ringkeep_proto::limits::MAX_MESSAGE_BYTES;
use ringkeep_proto::v1::{
    self, admin_server::AdminServer, blooms_server::BloomsServer, cache_server::CacheServer,
    cluster_server::ClusterServer, kv_server::KvServer, leases_server::LeasesServer,
    locks_server::LocksServer, namespaces_server::NamespacesServer, users_server::UsersServer,
    watches_server::WatchesServer,
};
use ringkeep_routing::dial::Dialer;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use self::cache::CacheService;
use self::coordination::CoordinationService;
use self::kv::KvService;
use self::relay::relay;
use self::users::UsersService;
use super::Services;
use super::auth::gate::{Post, guard, reclaim_places};
use super::driver::Handle;
use super::listener::Listener;
use super::peer::PeerService;
use super::peer::transport::MAX_BATCH_BYTES;
use crate::Error;
use crate::core::TICK;
use crate::wire::peer_server::PeerServer;

/// Anyone may send one.
const MAX_HEALTH_REQUEST_BYTES: usize = 1 << 10;

pub fn refuse(error: v1::Error) -> axum::response::Response {
    tonic::Status::from(error).into_http()
}

pub async fn routes(services: &Services) -> Result<axum::Router, Error> {
    let Services { node, dialer, listener, gate, admin, forwarder, broadcast, .. } = services;
    let (reporter, health) = tonic_health::server::health_reporter();
    report(&reporter, false).await;
    tokio::spawn(reclaim_places(node.clone(), listener.clone()));
    tokio::spawn(keep_reporting(node.clone(), listener.clone(), reporter));

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(ringkeep_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |error: tonic_reflection::server::Error| Error::Internal(error.to_string());
    let coordination = Arc::new(CoordinationService::new(forwarder.clone()));
    let cache = Arc::new(CacheService(forwarder.clone()));
    let kv = KvServer::new(KvService::new(forwarder.clone()));
    let routes = Routes::new(kv.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(
            PeerServer::new(PeerService {
                node: node.clone(),
                broadcast: broadcast.clone(),
                admin: admin.clone(),
            })
            .max_decoding_message_size(MAX_BATCH_BYTES),
        )
        .add_service(LocksServer::from_arc(coordination.clone()))
        .add_service(LeasesServer::from_arc(coordination.clone()))
        .add_service(WatchesServer::from_arc(coordination))
        .add_service(
            CacheServer::from_arc(cache.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            BloomsServer::from_arc(cache.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(NamespacesServer::from_arc(cache))
        .add_service(ClusterServer::from_arc(admin.clone()))
        .add_service(AdminServer::from_arc(admin.clone()))
        .add_service(UsersServer::new(UsersService { node: node.clone(), dialer: dialer.clone() }))
        .add_service(health.max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1().map_err(broken)?)
        .add_service(reflection().build_v1alpha().map_err(broken)?);
    let (post, relayer): (Post, (Handle, Dialer)) =
        ((gate.clone(), refuse), (node.clone(), dialer.clone()));
    let router = routes.into_axum_router().layer(from_fn_with_state(relayer, relay));
    Ok(router.layer(from_fn_with_state(post, guard)).with_state(()))
}

async fn keep_reporting(node: Handle, listener: Arc<Listener>, reporter: HealthReporter) {
    let mut was_ready = false;
    while let Ok(is_ready) = node.visit(|core, _| Ok(core.readiness().is_ok())).await {
        let is_ready = is_ready && listener.readiness().is_ok();
        if std::mem::replace(&mut was_ready, is_ready) != is_ready {
            report(&reporter, is_ready).await;
        }
        tokio::time::sleep(if is_ready { 4 * TICK } else { TICK }).await;
    }
}

async fn report(reporter: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    reporter.set_service_status("", status).await;
    for service in ["Kv", "Locks", "Leases", "Watches", "Cache", "Blooms", "Namespaces"] {
        reporter.set_service_status(format!("ringkeep.v1.{service}"), status).await;
    }
}
