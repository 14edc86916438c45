//! Images, container jobs, Dockerfile builds and GPUs.

mod actions;
mod buildah;
mod builds;
mod clients;
mod command;
mod export;
mod gpus;
mod jobs;
mod layers;
mod registry;
mod services;
