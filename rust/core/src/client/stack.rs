//! What `up` or a restart needs to know before it stops or starts anything.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Client;
use super::start::RunRequest;
use crate::ids::Scope;
use crate::spec::is_same_request;
use crate::status::Status;
use crate::store::claims;
use crate::store::ports::Ports;
use crate::{Result, inherited};

#[derive(Deserialize)]
pub struct PortsRequest {
    names: Vec<String>,
    /// The port that a name is to get, if that is free.
    #[serde(default)]
    preferred: HashMap<String, u16>,
    #[serde(default)]
    must_be_free: Vec<u16>,
}

#[derive(Serialize)]
pub struct Reserved {
    ports: Vec<u16>,
}

#[derive(Default, Serialize)]
pub struct Rehearsal {
    /// The newest run of the request's name.
    status: Option<Status>,
    is_same_request: bool,
}

impl Client {
    /// The port that a run of each name has, or will get for `port="auto"`.
    pub fn reserve_ports(&self, scope: &Scope, request: &PortsRequest) -> Result<Reserved> {
        self.home.prepare()?;
        let mut leases = Ports::lock(&self.home)?;
        request.must_be_free.iter().try_for_each(|&port| leases.check(port))?;
        let reserve = |name: &String| {
            leases.set_aside(request.preferred.get(name).copied(), &scope.place, name)
        };
        Ok(Reserved { ports: request.names.iter().map(reserve).collect::<Result<_>>()? })
    }

    /// What a start would find under its name. Nothing is started.
    pub fn rehearse(
        &self,
        scope: &Scope,
        request: &RunRequest,
        environment: &[u8],
    ) -> Result<Rehearsal> {
        inherited::require_same(&request.spec, environment)?;
        let name = request.spec.name.as_deref().unwrap_or_default();
        let Some(holder) = claims::name_holder(&self.home, &scope.place, name)? else {
            return Ok(Rehearsal::default());
        };

        let found = self.find(scope, &holder.id)?;
        Ok(Rehearsal {
            status: found.map(|run| self.describe(&run)).transpose()?,
            is_same_request: is_same_request(&holder.request, &request.spec.identity()),
        })
    }
}
