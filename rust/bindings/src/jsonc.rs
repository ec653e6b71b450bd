//! Reading and editing JSON that has comments, as agent hosts keep their settings.

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstNode, CstObjectProp, CstRootNode};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::Value;

/// Comments and trailing commas. No host reads any other departure from JSON.
const DIALECT: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// The document as plain JSON, with its keys in their order. A blank one is an empty object.
#[pyfunction]
pub fn read_jsonc(text: &str) -> PyResult<String> {
    Ok(parse(text)?.value().map_or_else(|| "{}".to_owned(), |node| plain(&node)))
}

/// Sets `key` in the object that `parents` lead to. With no value, it removes the key.
#[pyfunction]
pub fn edit_jsonc(
    text: &str,
    parents: Vec<String>,
    key: &str,
    value: Option<&str>,
) -> PyResult<String> {
    let root = parse(text)?;
    let mut object = root.object_value_or_create();
    for name in &parents {
        object = object.and_then(|object| object.object_value_or_create(name));
    }
    let object = object.ok_or_else(|| mistake(format!("{key} would not be in an object")))?;

    let value = value.map(serde_json::from_str).transpose().map_err(mistake)?;
    match (object.get(key), value) {
        (Some(property), Some(value)) => replace(&property, value),
        (Some(property), None) => property.remove(),
        (None, Some(value)) => _ = object.append(key, input(value)),
        (None, None) => {}
    }
    Ok(root.to_string())
}

fn parse(text: &str) -> PyResult<CstRootNode> {
    CstRootNode::parse(text, &DIALECT).map_err(mistake)
}

fn plain(node: &CstNode) -> String {
    if let Some(object) = node.as_object() {
        let entry = |property: &CstObjectProp| {
            Some(format!("{}:{}", property.name()?.as_string_lit()?, plain(&property.value()?)))
        };
        let entries: Vec<_> = object.properties().iter().filter_map(entry).collect();
        format!("{{{}}}", entries.join(","))
    } else if let Some(array) = node.as_array() {
        let items: Vec<_> = array.elements().iter().map(plain).collect();
        format!("[{}]", items.join(","))
    } else {
        node.to_string()
    }
}

/// The items that a list keeps also keep their layout and their comments.
fn replace(property: &CstObjectProp, value: Value) {
    let (Some(array), Value::Array(wanted)) = (property.array_value(), &value) else {
        return property.set_value(input(value));
    };

    let mut wanted = wanted.iter().peekable();
    for element in array.elements() {
        let old = serde_json::from_str::<Value>(&plain(&element)).ok();
        if wanted.next_if(|next| Some(*next) == old.as_ref()).is_none() {
            element.remove();
        }
    }
    for item in wanted {
        array.append(input(item.clone()));
    }
}

fn input(value: Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(truth) => CstInputValue::Bool(truth),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text),
        Value::Array(items) => CstInputValue::Array(items.into_iter().map(input).collect()),
        Value::Object(entries) => {
            CstInputValue::Object(entries.into_iter().map(|(key, it)| (key, input(it))).collect())
        }
    }
}

fn mistake(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}
