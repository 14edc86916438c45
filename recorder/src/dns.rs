//! The sandbox's name server. It never asks another, so no name leaves the machine before a request does.

use std::net::Ipv4Addr;

use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

pub struct NameServer {
    pub address: Ipv4Addr,
    /// The names from `--add-host`, which resolve whatever they look like.
    pub added: Vec<String>,
}

impl NameServer {
    pub fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?.clone();
        let name = question.qname.to_string().to_lowercase();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let could_exist =
            name.rsplit_once('.').is_some_and(|(_, top)| !["invalid", "localhost", "arpa"].contains(&top));
        if !could_exist && !self.added.contains(&name) {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                3600,
                RData::A(A::from(self.address)),
            ));
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }
}
