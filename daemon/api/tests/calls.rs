//! Which calls are accepted.

use hugepaged_api::{AnyMethod, BadCall, INTERFACE, INTERFACE_DESCRIPTION, Method, RawCall};
use serde_json::{Map, Value, json};

fn parse(call: Value) -> Result<AnyMethod, BadCall> {
    serde_json::from_value::<RawCall>(call).unwrap().parse()
}

fn call(method: &str, parameters: Value) -> Result<AnyMethod, BadCall> {
    parse(json!({ "method": format!("{INTERFACE}.{method}"), "parameters": parameters }))
}

fn invalid(name: &str) -> Result<AnyMethod, BadCall> {
    Err(BadCall::InvalidParameter(name.into()))
}

/// Each method of the interface description, with a value for each of its parameters.
fn declared_methods() -> Vec<(&'static str, Map<String, Value>)> {
    let parameter = |text: &str| {
        let (name, kind) = text.trim().split_once(": ")?;
        let value = match kind.trim_start_matches('?') {
            "int" => json!(1),
            "float" => json!(1.5),
            "bool" => json!(true),
            "string" => json!("a"),
            "Subject" => json!({ "pid": 1, "tree": 1, "unit": "a" }),
            other => panic!("no sample of {other}"),
        };
        Some((name.to_owned(), value))
    };
    let methods = INTERFACE_DESCRIPTION.split("\nmethod ").skip(1).map(|text| {
        let (name, list) = text.split_once(')').unwrap().0.split_once('(').unwrap();
        (name, list.split(',').filter_map(parameter).collect())
    });
    methods.collect()
}

#[test]
fn every_method_takes_its_declared_parameters_and_refuses_any_other_by_name() {
    let methods = declared_methods();
    assert!(methods.len() >= 16);
    for (method, parameters) in methods {
        let Ok(AnyMethod::Control(parsed)) = call(method, json!(parameters)) else {
            panic!("{method} is refused");
        };
        assert_eq!(json!(parsed)["parameters"], json!(parameters));
        for value in [json!(true), json!(null), json!({})] {
            let mut misspelt = json!(parameters);
            misspelt["dryrun"] = value.clone();
            assert_eq!(call(method, misspelt), invalid("dryrun"), "{method}");
            if parameters.contains_key("subject") {
                let mut nested = json!(parameters);
                nested["subject"]["dry_run"] = value;
                assert_eq!(call(method, nested), invalid("subject.dry_run"), "{method}");
            }
        }
        for name in parameters.keys() {
            let mut mistyped = json!(parameters);
            mistyped[name] = json!([]);
            assert_eq!(call(method, mistyped), invalid(name), "{method}");
        }
    }
}

#[test]
fn the_rest_of_a_call_is_as_strict() {
    let pause = format!("{INTERFACE}.Pause");
    let for_good = Ok(AnyMethod::Control(Method::Pause { seconds: None }));
    assert_eq!(parse(json!({ "method": pause })), for_good);
    assert_eq!(call("Pause", Value::Null), for_good);
    assert_eq!(parse(json!({ "method": pause, "params": { "seconds": 1 } })), invalid("params"));
    assert_eq!(call("Pause", json!([1])), invalid("parameters"));
    assert_eq!(call("Explain", json!({})), invalid("subject"));
    assert_eq!(call("Explain", json!({ "subject": { "pid": "1" } })), invalid("subject.pid"));
    assert_eq!(
        call("Dance", json!({ "a": 1 })),
        Err(BadCall::MethodNotFound(format!("{INTERFACE}.Dance")))
    );
    for (method, interface) in [("org.example.Dance", "org.example"), ("GetStatus", "")] {
        let not_found = Err(BadCall::InterfaceNotFound(interface.into()));
        assert_eq!(parse(json!({ "method": method })), not_found);
    }
    for method in ["GetInfo", "GetInterfaceDescription"] {
        let method = format!("org.varlink.service.{method}");
        assert_eq!(parse(json!({ "method": method, "parameters": { "a": 1 } })), invalid("a"));
    }
}
