//! Reads a Varlink call strictly. An ignored parameter would turn a misspelt `dry_run` into action.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{INTERFACE, Method, SERVICE_INTERFACE};

/// The methods of `org.varlink.service`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(tag = "method", content = "parameters", deny_unknown_fields)]
pub enum ServiceMethod {
    #[serde(rename = "org.varlink.service.GetInfo")]
    GetInfo {},
    #[serde(rename = "org.varlink.service.GetInterfaceDescription")]
    GetInterfaceDescription { interface: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum AnyMethod {
    Service(ServiceMethod),
    Control(Method),
}

/// Named as the errors of `org.varlink.service`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BadCall {
    InterfaceNotFound(String),
    MethodNotFound(String),
    /// One that is unknown, missing or of the wrong type. A nested one is named as `subject.pid`.
    InvalidParameter(String),
}

/// A call as it was sent, less the flags `more`, `oneway` and `upgrade`.
#[derive(Debug, Deserialize)]
pub struct RawCall {
    method: String,
    parameters: Option<Value>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl RawCall {
    pub fn parse(&self) -> Result<AnyMethod, BadCall> {
        // A misspelt `parameters` would drop all of them.
        if let Some(name) = self.unknown.keys().next() {
            return Err(BadCall::InvalidParameter(name.clone()));
        }
        match self.method.rsplit_once('.').map_or("", |(interface, _)| interface) {
            SERVICE_INTERFACE => self.parse_as().map(AnyMethod::Service),
            INTERFACE => self.parse_as().map(AnyMethod::Control),
            other => Err(BadCall::InterfaceNotFound(other.into())),
        }
    }

    fn parse_as<T: DeserializeOwned>(&self) -> Result<T, BadCall> {
        let parameters = match &self.parameters {
            None => &Map::new(),
            Some(Value::Object(parameters)) => parameters,
            Some(_) => return Err(BadCall::InvalidParameter("parameters".into())),
        };
        let call = json!({ "method": self.method, "parameters": parameters });
        serde_path_to_error::deserialize(call).map_err(|error| {
            let mut path: Vec<_> = error.path().iter().map(ToString::to_string).collect();
            if path.first().is_none_or(|field| field != "parameters") {
                return BadCall::MethodNotFound(self.method.clone());
            }
            // The path of a missing field ends at its parent.
            if let Some(name) = error.inner().to_string().strip_prefix("missing field ") {
                path.push(name.trim_matches('`').into());
            }
            BadCall::InvalidParameter(path[1..].join("."))
        })
    }
}
