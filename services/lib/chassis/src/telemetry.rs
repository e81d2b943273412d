//! Logs, and traces by OTLP. Each waits in a bounded queue for a thread of its own, so a slow disk or
//! a dead collector loses some and slows nothing.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context as _, Result};
pub use opentelemetry::trace::SpanKind;
use opentelemetry::{
    Context, KeyValue, Value,
    propagation::TextMapPropagator,
    trace::{Span as _, SpanBuilder, Status, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{Sampler, SdkTracer, SdkTracerProvider},
};
use redoubt_model::{identity::Service, record::TRACEPARENT, text::clip};
use tracing_appender::non_blocking::NonBlockingBuilder;
pub(crate) use tracing_appender::non_blocking::WorkerGuard as Logs;
use tracing_subscriber::EnvFilter;

use crate::config::{Config, LogFormat};

const EXPORT_LIMIT: Duration = Duration::from_secs(5);
const FLUSH_LIMIT: Duration = Duration::from_millis(500);
const MAX_NAME_BYTES: usize = 128;
const MAX_QUEUED_LINES: usize = 1024;

/// Dropping the result writes out what is queued.
pub(crate) fn start_logs(format: LogFormat) -> Logs {
    let queue = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES);
    let (writer, flush) = queue.finish(std::io::stderr());
    let filter =
        EnvFilter::try_from_env("REDOUBT_LOG").unwrap_or_else(|_| "warn,redoubt=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    // Its complaint about a full disk would go to the same log, and panic.
    let logs = logs.log_internal_errors(false).with_writer(writer);
    let _ = match format {
        LogFormat::Text => logs.try_init(),
        LogFormat::Json => logs.json().flatten_event(true).try_init(),
    };
    flush
}

pub struct Traces(Option<(SdkTracerProvider, SdkTracer)>);

/// Ends when dropped. With no collector it is nothing.
#[derive(Default)]
pub struct Span(Option<Box<opentelemetry_sdk::trace::Span>>);

impl Traces {
    pub(crate) fn start(config: &Config, service: Service, instance: &str) -> Result<Self> {
        if config.otlp.is_empty() {
            return Ok(Self(None));
        }
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(&config.otlp);
        let resource = Resource::builder_empty()
            .with_service_name(format!("redoubt-{service}"))
            .with_attribute(KeyValue::new("service.instance.id", instance.to_owned()));
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.with_timeout(EXPORT_LIMIT).build().context("otlp")?)
            // An agent must not be able to hide a crossing by saying that it is not sampled.
            .with_sampler(Sampler::AlwaysOn)
            .with_resource(resource.build())
            .build();
        let tracer = provider.tracer("redoubt");
        Ok(Self(Some((provider, tracer))))
    }

    /// A `parent` that is no W3C `traceparent` is ignored.
    pub fn span(&self, name: &str, kind: SpanKind, parent: Option<&str>) -> Span {
        Span(self.0.as_ref().map(|(_, tracer)| {
            let carrier = HashMap::from_iter(parent.map(|it| (TRACEPARENT.into(), it.into())));
            let parent = TraceContextPropagator::new()
                .extract_with_context(&Context::new(), &carrier as &HashMap<String, String>);
            let span = SpanBuilder::from_name(clip(name, MAX_NAME_BYTES).into_owned());
            Box::new(span.with_kind(kind).start_with_context(tracer, &parent))
        }))
    }

    pub(crate) async fn flush(&self) {
        if let Some((provider, _)) = &self.0 {
            let provider = provider.clone();
            let flush = tokio::task::spawn_blocking(move || provider.shutdown());
            let _ = tokio::time::timeout(FLUSH_LIMIT, flush).await;
        }
    }
}

impl Span {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        if let Some(span) = &mut self.0 {
            span.set_attribute(KeyValue::new(key, value));
        }
    }

    /// `kind` is one of a few words: a rule, or an outcome.
    pub fn fail(&mut self, kind: &'static str) {
        self.set("error.type", kind);
        if let Some(span) = &mut self.0 {
            span.set_status(Status::error(kind));
        }
    }

    pub fn traceparent(&self) -> Option<String> {
        let context = self.0.as_ref()?.span_context();
        Some(format!("00-{}-{}-01", context.trace_id(), context.span_id()))
    }
}
