//! The sandbox as a whole machine: its users, its network card, its services and its size.

mod cases;
mod services;
mod settings;
mod size;
mod users;
