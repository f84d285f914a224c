//! An interpreter of the JSON Schema keywords that the published schema uses, and of no others.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use super::report::Path;

/// One place where a value breaks the schema.
pub(super) struct Breach<'s, 'v> {
    /// The keyword that is broken, or `"false"` for a schema that allows nothing.
    pub keyword: &'s str,
    /// The schema that holds the keyword.
    pub schema: &'s Value,
    /// The innermost member of an `allOf` that the schema lies in.
    pub rule: Option<&'s Value>,
    pub path: Path,
    pub found: &'v Value,
    /// The key that `required` misses, or that `additionalProperties` refuses.
    pub key: String,
}

/// Every breach of `schema` by `value`.
pub(super) fn breaches<'s, 'v>(schema: &'s Value, value: &'v Value) -> Vec<Breach<'s, 'v>> {
    let mut walk = Walk { root: schema, rule: None, path: Path::default(), breaches: Vec::new() };
    walk.visit(schema, value);
    walk.breaches
}

struct Walk<'s, 'v> {
    root: &'s Value,
    rule: Option<&'s Value>,
    path: Path,
    breaches: Vec<Breach<'s, 'v>>,
}

impl<'s, 'v> Walk<'s, 'v> {
    fn visit(&mut self, schema: &'s Value, value: &'v Value) {
        if *schema == false {
            self.breach("false", schema, value, "");
        }
        for (keyword, argument) in schema.as_object().into_iter().flatten() {
            match keyword.as_str() {
                "$ref" => {
                    let pointer = argument.as_str().and_then(|text| text.strip_prefix('#'));
                    let target = pointer.and_then(|pointer| self.root.pointer(pointer));
                    self.visit(target.expect("the schema refers to its own parts"), value);
                }
                "allOf" => {
                    for rule in list(argument) {
                        let outer = self.rule.replace(rule);
                        self.visit(rule, value);
                        self.rule = outer;
                    }
                }
                "if" => {
                    let branch = if self.allows(argument, value) { "then" } else { "else" };
                    self.visit(&schema[branch], value);
                }
                "not" if self.allows(argument, value) => self.breach(keyword, schema, value, ""),
                "items" => {
                    for (number, item) in list(value).iter().enumerate() {
                        self.descend(&number.to_string(), argument, item);
                    }
                }
                "required" if value.is_object() => {
                    let keys = list(argument).iter().filter_map(Value::as_str);
                    for key in keys.filter(|&key| value.get(key).is_none()) {
                        self.breach(keyword, schema, value, key);
                    }
                }
                "properties" => self.properties(schema, value),
                _ if holds(keyword, argument, value) == Some(false) => {
                    self.breach(keyword, schema, value, "");
                }
                _ => {}
            }
        }
    }

    /// Applies `properties`, and the `patternProperties` and `additionalProperties` beside it.
    fn properties(&mut self, schema: &'s Value, value: &'v Value) {
        for (key, member) in value.as_object().into_iter().flatten() {
            let patterns = schema["patternProperties"].as_object().into_iter().flatten();
            let matching = patterns.filter(|(pattern, _)| matches(pattern, key) == Some(true));
            let named = schema["properties"].get(key);
            let mut known = false;
            for subschema in named.into_iter().chain(matching.map(|(_, subschema)| subschema)) {
                known = true;
                self.descend(key, subschema, member);
            }
            if !known && schema["additionalProperties"] == false {
                self.breach("additionalProperties", schema, value, key);
            }
        }
    }

    fn descend(&mut self, step: &str, schema: &'s Value, value: &'v Value) {
        self.path.0.push(step.into());
        self.visit(schema, value);
        self.path.0.pop();
    }

    /// Whether `value` meets `schema`. What it breaks is not reported.
    fn allows(&mut self, schema: &'s Value, value: &'v Value) -> bool {
        let before = self.breaches.len();
        self.visit(schema, value);
        self.breaches.drain(before..).len() == 0
    }

    fn breach(&mut self, keyword: &'s str, schema: &'s Value, found: &'v Value, key: &str) {
        let (rule, path) = (self.rule, self.path.clone());
        self.breaches.push(Breach { keyword, schema, rule, path, found, key: key.into() });
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether `value` meets a keyword that has no subschema. `None` for any other keyword. As the
/// standard says, a keyword about one kind of value lets all other kinds pass.
fn holds(keyword: &str, argument: &Value, value: &Value) -> Option<bool> {
    let number = value.as_number();
    let length = value.as_array().map(|items| items.len() as u64);
    Some(match keyword {
        "type" => match argument.as_str()? {
            "object" => value.is_object(),
            "array" => value.is_array(),
            "string" => value.is_string(),
            "boolean" => value.is_boolean(),
            "number" => value.is_number(),
            "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            _ => return None,
        },
        "const" => value == argument,
        "enum" => list(argument).contains(value),
        "pattern" => {
            matches(argument.as_str()?, value.as_str().unwrap_or_default())? || !value.is_string()
        }
        "minimum" => compare(number, argument.as_number()?) != Some(Ordering::Less),
        "maximum" => compare(number, argument.as_number()?) != Some(Ordering::Greater),
        "minItems" => length.is_none() || length >= argument.as_u64(),
        "maxItems" => length <= argument.as_u64(),
        _ => return None,
    })
}

/// Integers are compared as they are, since a float cannot tell 2^63 from 2^63 - 1.
fn compare(number: Option<&Number>, limit: &Number) -> Option<Ordering> {
    match number?.as_i128().zip(limit.as_i128()) {
        Some((number, limit)) => Some(number.cmp(&limit)),
        None => number?.as_f64().partial_cmp(&limit.as_f64()),
    }
}

/// Whether `text` matches one of the schema's regular expressions. `None` for any other.
fn matches(pattern: &str, text: &str) -> Option<bool> {
    match pattern {
        r"^0\.(1(\.[0-9]+(\+[0-9A-Za-z.-]+)?)?|2\.0-reshape)$" => {
            let made_of = |text: &str, allowed: fn(char) -> bool| {
                !text.is_empty() && text.chars().all(allowed)
            };
            let (version, build) = text.split_once('+').unwrap_or((text, "none"));
            let patch = version.strip_prefix("0.1.").unwrap_or_default();
            let patched = made_of(patch, |c| c.is_ascii_digit())
                && made_of(build, |c| c.is_ascii_alphanumeric() || c == '.' || c == '-');
            Some(patched || text == "0.1" || text == "0.2.0-reshape")
        }
        _ => {
            let literal =
                |prefix: &&str| prefix.chars().all(|c| c.is_ascii_lowercase() || c == '_');
            pattern.strip_prefix('^').filter(literal).map(|prefix| text.starts_with(prefix))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::schema::SCHEMA, *};

    /// Fails at any keyword, or any form of one, that the interpreter would pass over.
    fn assert_known(schema: &Value) {
        let Some(keywords) = schema.as_object() else { return assert!(schema.is_boolean()) };
        for (keyword, argument) in keywords {
            let members = || argument.as_object().unwrap();
            match keyword.as_str() {
                "$schema" | "title" | "description" | "required" => {}
                "$ref" => assert!(SCHEMA.pointer(&argument.as_str().unwrap()[1..]).is_some()),
                "if" | "then" | "else" | "not" | "items" => assert_known(argument),
                "allOf" => list(argument).iter().for_each(assert_known),
                "$defs" | "properties" => members().values().for_each(assert_known),
                "patternProperties" => {
                    assert!(keywords.contains_key("properties"));
                    assert!(members().keys().all(|pattern| matches(pattern, "").is_some()));
                    members().values().for_each(assert_known);
                }
                "additionalProperties" => {
                    assert!(*argument == false && keywords.contains_key("properties"));
                }
                _ => assert!(holds(keyword, argument, &Value::Null).is_some(), "{keyword}"),
            }
        }
    }

    #[test]
    fn the_schema_uses_only_keywords_that_are_interpreted() {
        assert_known(&SCHEMA);
    }

    #[test]
    #[should_panic(expected = "uniqueItems")]
    fn another_keyword_would_be_noticed() {
        assert_known(&serde_json::json!({"items": {"uniqueItems": true}}));
    }
}
