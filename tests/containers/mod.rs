//! Images, container jobs, Dockerfile builds and GPUs.
