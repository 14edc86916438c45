//! `repro serve` and `repro token`

use std::net::TcpListener;

use jiff::Timestamp;
use repro_cache::remote::wire::Access;
use repro_git::Project;
use repro_server::{Server, Settings, Storage, Token, Tokens};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::args::{self, Global, Scope, Serve, TokenCommand};
use crate::failure::{Exit, Failure, SUCCESS};
use crate::io_error::cannot;
use crate::settings;
use crate::ui::{self, Out, plain};

pub fn open(arguments: &args::Storage) -> Result<Storage, Failure> {
    let usual = || settings::home().map(|home| home.join("server").to_string_lossy().into_owned());
    Storage::open(&arguments.storage.clone().map_or_else(usual, Ok)?).map_err(Failure::of_server)
}

pub fn serve(arguments: &Serve) -> Exit {
    let Serve { listen, max_size: max_bytes, retention, grace, .. } = *arguments;
    // Each connection takes a descriptor, and may take another for its body.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
    let tls = arguments.tls_cert.clone().zip(arguments.tls_key.clone()).map(Into::into);
    let log = |line: serde_json::Value| Out::Stderr.raw(format!("{line}\n").as_bytes());
    let public_url = arguments.public_url.clone();
    let settings = Settings { max_bytes, retention, grace, tls, public_url, log };
    let server = Server::new(open(&arguments.storage)?, settings);
    let server = server.map_err(Failure::of_server)?;
    let listener = TcpListener::bind(listen).map_err(cannot(&format!("listen on {listen}")))?;
    // Listening again raises the backlog, so that a burst of connections is not refused.
    rustix::net::listen(&listener, 4096).map_err(cannot(&format!("listen on {listen}")))?;
    server.run(listener).map_err(Failure::of_server)?;
    Ok(SUCCESS)
}

pub fn token(global: &Global, arguments: &args::Token) -> Exit {
    let tokens = Tokens::new(open(&arguments.storage)?.into());
    match &arguments.command {
        TokenCommand::Create { scope, project, refs, expires, name } => {
            let created = Timestamp::now();
            let scope = match scope {
                Scope::Read => Access::Read,
                Scope::Write => Access::Write,
                Scope::Admin => Access::Admin,
            };
            let expires = expires.map(|time| created.saturating_add(time).unwrap_or(Timestamp::MAX));
            let project = project.as_deref().map(Project::id_of);
            let refs = refs.clone();
            let mut token = Token {
                id: String::new(),
                name: name.clone(),
                scope,
                project,
                refs,
                has_literal_refs: false,
                created,
                expires,
            };
            let secret = tokens.create(&mut token).map_err(Failure::of_server)?;
            let mut document = json!(token);
            document["token"] = json!(secret);
            ui::answer(global.json, &document, &secret);
        }
        TokenCommand::List => {
            let all = tokens.list().map_err(Failure::of_server)?;
            let table =
                ui::titled_table(&["ID", "SCOPE", "PROJECT", "REFS", "EXPIRES", "NAME"], all.iter().map(row));
            ui::answer(global.json, &all, &table);
        }
        TokenCommand::Revoke { id } => {
            let token = tokens.revoke(id).map_err(Failure::of_server)?;
            ui::answer(global.json, &token, &format!("The token {} is revoked", token.id));
        }
    }
    Ok(SUCCESS)
}

fn row(Token { id, name, scope, project, refs, expires, .. }: &Token) -> Vec<String> {
    let cells = [
        id,
        json!(scope).as_str().unwrap_or_default(),
        project.as_deref().unwrap_or("(all)"),
        &refs.join(" "),
        &expires.map_or("never".into(), ui::moment),
        name.as_deref().unwrap_or_default(),
    ]
    .map(plain);
    cells.into()
}
