//! What a node knows of the whole cluster: its map and users, its time and its feature level.
//!
//! One Raft group, the *meta group*, orders the changes of the map and the users ([`meta`]). Its
//! leader commits operators' edits, ends finished moves and empties dead members ([`rebalancer`]).
//! Nodes pass the newest version on to each other, and each keeps exactly the replicas that its map
//! gives it ([`membership`]). [`peers`] tracks the neighbours, [`clock`] agrees on a time with
//! them, and [`level`] says which release's features may be used.
//!
//! A node that cannot take part asks its peers for an [`introduction`]. From those it forms or joins
//! a cluster ([`joining`]), has itself replaced ([`repair`]), or finds members that have new
//! [`addresses`].
//!
//! Only the meta group may make a new map, which is why a node can take one from any member. Each
//! node keeps the map in its own log, so reads and writes go on while the meta group is down.

pub mod addresses;
pub mod clock;
pub mod introduction;
pub mod joining;
pub mod level;
pub mod membership;
pub mod meta;
pub mod peers;
pub mod rebalancer;
pub mod repair;
