//! The sandbox's name server. It never asks another, so no name leaves the machine before a request does.

use std::net::Ipv4Addr;

use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

pub type Resolver = dyn Fn(&str) -> Option<Vec<Ipv4Addr>> + Send + Sync;

pub struct NameServer {
    pub address: Ipv4Addr,
    /// The names from `--add-host`, which resolve whatever they look like.
    pub added: Vec<String>,
}

impl NameServer {
    /// `neighbours` gives the addresses of a name that is not the gateway's to resolve.
    pub fn answer(&self, query: &[u8], neighbours: &Resolver) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?.clone();
        let name = question.qname.to_string().to_lowercase();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let could_exist =
            name.rsplit_once('.').is_some_and(|(_, top)| !["invalid", "localhost", "arpa"].contains(&top));
        let own = || Vec::from_iter((could_exist || self.added.contains(&name)).then_some(self.address));
        // A container may start again with another address.
        let (addresses, seconds) =
            neighbours(&name).map_or_else(|| (own(), 3600), |addresses| (addresses, 1));
        if addresses.is_empty() {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            let record = |address| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, seconds, RData::A(A::from(address)))
            };
            reply.answers.extend(addresses.into_iter().map(record));
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }
}
