//! Prometheus metrics. No label holds text from an agent or a person.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{Router, routing::get};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use redoubt_model::record::{Record, kind};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Reading = (Gauge, Box<dyn Fn() -> i64 + Send>);

pub struct Metrics {
    registry: Mutex<Registry>,
    readings: Mutex<Vec<Reading>>,
    records: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Metrics {
    pub(crate) fn new() -> Arc<Self> {
        let (mut registry, records) = (Registry::with_prefix("redoubt"), Family::default());
        registry.register("records", "Records made here, by kind and decision", records.clone());
        Arc::new(Self { registry: Mutex::new(registry), readings: Mutex::default(), records })
    }

    /// `read` is called at each scrape.
    pub fn gauge(&self, name: &str, help: &str, read: impl Fn() -> i64 + Send + 'static) {
        let gauge = Gauge::default();
        self.registry.lock().register(name, help, gauge.clone());
        self.readings.lock().push((gauge, Box::new(read)));
    }

    /// Of seconds, from half a millisecond to eight seconds.
    pub fn timer(&self, name: &str, help: &str) -> Timer {
        let timer = Histogram::new(exponential_buckets(0.0005, 2.0, 15));
        self.registry.lock().register(name, help, timer.clone());
        Timer(timer)
    }

    pub(crate) fn count(&self, record: &Record) {
        let kind = kind::ALL.into_iter().find(|kind| *kind == record.kind).unwrap_or("other");
        let decision = record.decision.map_or("none", |decision| decision.name());
        self.records.get_or_create(&[("kind", kind), ("decision", decision)]).inc();
    }

    fn scrape(&self) -> String {
        self.readings.lock().iter().for_each(|(gauge, read)| _ = gauge.set(read()));
        let mut text = String::new();
        let _ = encode(&mut text, &self.registry.lock());
        text
    }

    pub(crate) async fn serve(self: Arc<Self>, address: SocketAddr) -> Result<()> {
        let listener = tokio::net::TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        let page = move || std::future::ready(([("content-type", CONTENT_TYPE)], self.scrape()));
        tokio::spawn(
            axum::serve(listener, Router::new().route("/metrics", get(page))).into_future(),
        );
        Ok(())
    }
}

pub struct Timer(Histogram);

impl Timer {
    pub fn since(&self, start: std::time::Instant) {
        self.0.observe(start.elapsed().as_secs_f64());
    }
}
