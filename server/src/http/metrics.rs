//! One replica's metrics for Prometheus. No label names a project.

use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::{Result, Server};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram>,
    pub hits: Counter,
    pub misses: Counter,
    pub received: Counter,
    pub sent: Counter,
    stored: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(0.001, 3.0, 10))) as fn() -> _,
        );
        let mut all = Self {
            registry: Registry::with_prefix("repro"),
            requests: Family::default(),
            seconds,
            hits: Counter::default(),
            misses: Counter::default(),
            received: Counter::default(),
            sent: Counter::default(),
            stored: Gauge::default(),
        };
        let registry = &mut all.registry;
        registry.register("requests", "Requests", all.requests.clone());
        registry.register("request_seconds", "The time until an answer began", all.seconds.clone());
        registry.register("hits", "Lookups that found an entry", all.hits.clone());
        registry.register("misses", "Lookups that found none", all.misses.clone());
        registry.register("received_bytes", "Chunks that were uploaded, as packed", all.received.clone());
        registry.register("sent_bytes", "Chunks that were fetched, as packed", all.sent.clone());
        registry.register("stored_bytes", "All packs, as far as this replica knows", all.stored.clone());
        all
    }

    pub fn note_request(&self, route: String, status: u16, elapsed: Duration) {
        self.seconds.get_or_create(&vec![("route", route.clone())]).observe(elapsed.as_secs_f64());
        self.requests.get_or_create(&vec![("route", route), ("status", status.to_string())]).inc();
    }
}

impl Server {
    pub(super) fn metrics_page(&self) -> Result<impl IntoResponse + use<>> {
        let metrics = &self.http.metrics;
        let mut text = String::new();
        metrics.stored.set(self.stored_bytes.load(Ordering::Relaxed).cast_signed());
        prometheus_client::encoding::text::encode(&mut text, &metrics.registry)
            .map_err(std::io::Error::other)?;
        Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
    }
}
