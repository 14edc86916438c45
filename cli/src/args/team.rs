//! The team's server, and who may use it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum, ValueHint};

#[derive(Args)]
pub struct Storage {
    /// A directory, or s3://BUCKET/PREFIX [default: `server` in REPRO_HOME]
    #[arg(long, global = true, value_name = "PLACE", value_hint = ValueHint::DirPath)]
    pub storage: Option<String>,
}

#[derive(Args)]
pub struct Serve {
    /// Port 0 takes any that is free
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8380", value_parser = address)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub storage: Storage,
    /// The least recently used is evicted down to this
    #[arg(long, value_name = "SIZE", default_value = "100GB", value_parser = super::size)]
    pub max_size: u64,
    /// What nobody has used for this long is evicted
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = duration)]
    pub retention: Duration,
    /// How long one push may take. Collection runs six times in it
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub grace: Duration,
    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", value_hint = ValueHint::FilePath)]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_hint = ValueHint::FilePath)]
    pub tls_key: Option<PathBuf>,
    /// The address that users have, for the commands on pages [default: from each request's headers]
    #[arg(long, value_name = "URL", value_parser = public_url, value_hint = ValueHint::Url)]
    pub public_url: Option<url::Url>,
}

#[derive(Args)]
pub struct Token {
    #[command(subcommand)]
    pub command: TokenCommand,
    #[command(flatten)]
    pub storage: Storage,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it. It is not shown again
    Create {
        #[arg(long)]
        scope: Scope,
        /// A project's origin URL, or any name [default: every project]
        #[arg(long)]
        project: Option<String>,
        /// The refs that it may write, such as main, 'refs/pull/**' or '**'. Without any, only it reads what it writes
        #[arg(long, value_name = "GLOB")]
        refs: Vec<String>,
        /// How long it is good, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        expires: Option<Duration>,
        /// Whose it is, for the list
        #[arg(long)]
        name: Option<String>,
    },
    /// List the tokens
    List,
    /// End a token at once
    Revoke {
        /// Its id, or the token itself
        id: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Scope {
    Read,
    Write,
    /// Also remove entries and runs
    Admin,
}

#[derive(Args)]
pub struct Trust {
    #[command(subcommand)]
    pub command: TrustCommand,
    #[command(flatten)]
    pub storage: Storage,
}

#[derive(Subcommand)]
pub enum TrustCommand {
    /// Let a repository's CI jobs in by their ID tokens. Each may write only its own ref
    Add {
        #[arg(long, default_value = "github")]
        provider: Provider,
        /// The project's origin URL, or any name
        #[arg(long)]
        project: String,
        /// The number of the repository on GitHub, or of the project on GitLab
        #[arg(long, value_name = "NUMBER")]
        repository_id: u64,
        /// This server's address, as jobs have it in REPRO_REMOTE
        #[arg(long, value_name = "URL", value_hint = ValueHint::Url)]
        audience: String,
        /// Who signs the tokens. GitLab needs it [default: GitHub's own]
        #[arg(long, value_name = "URL", value_hint = ValueHint::Url)]
        issuer: Option<String>,
    },
    /// List the trusted repositories
    List,
    /// Stop trusting a repository at once
    Remove {
        /// The trust's id, from the list
        id: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Provider {
    Github,
    Gitlab,
}

fn public_url(text: &str) -> Result<url::Url, &'static str> {
    let is_plain = |url: &url::Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    url::Url::parse(text).ok().filter(is_plain).ok_or("expected http[s]://HOST[:PORT][/PATH]")
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let found = std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|mut all| all.next());
    found.ok_or("expected ADDRESS:PORT, such as 0.0.0.0:8380")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.trim().to_lowercase().parse::<jiff::Span>().ok();
    let time = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
    time.and_then(|time| Duration::try_from(time).ok())
        .filter(|time| !time.is_zero())
        .ok_or("expected a time such as 30s, 12h or 90d")
}
