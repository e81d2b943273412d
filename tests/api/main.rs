//! Tests that need more than the command line: they speak gRPC and SQL to a real deployment.
#![cfg(test)]

mod authorisation;
mod deployment;
mod forgery;
mod ledger;
mod quota;
mod shape;
mod store;
