//! The gRPC API. Its types stay at the edges: `convert` turns them into the model's.

mod convert;
mod convert_budget;

#[allow(clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("redoubt.v1");
}

pub use generated::*;

/// An encoded `FileDescriptorSet` of the whole API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The limit for the calls that carry records or whole sets of orders. Others keep tonic's 4 MiB.
pub const LARGE_MESSAGE_BYTES: usize = 64 << 20;
