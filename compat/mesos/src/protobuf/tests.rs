use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const ALL: [Definition; 4] = [scheduler::CALL, scheduler::EVENT, executor::CALL, executor::EVENT];

fn read(definition: Definition, message: &[u8]) -> Result<Value, String> {
    to_json(definition, message, 1 << 20).map(|json| serde_json::from_slice(&json).unwrap())
}

fn write(definition: Definition, json: impl ToString) -> Vec<u8> {
    let mut message = Vec::new();
    from_json(definition, json.to_string().as_bytes(), &mut message);
    message
}

/// A message that has every field, with values that follow from `seed`.
fn filled(definition: Definition, seed: u64, text: &str) -> Value {
    let member = |field: &Field| {
        let seed = seed.rotate_left(field.number * 7);
        let value = match field.kind {
            FieldKind::Bool => json!(seed & 1 == 1),
            FieldKind::Int32 => json!(seed as i32),
            FieldKind::Int64 => json!(seed as i64),
            FieldKind::Uint32 => json!(seed as u32),
            FieldKind::Uint64 => json!(seed),
            FieldKind::Double => json!(f64::from(seed as i32) / 8.0),
            FieldKind::Text => json!(text),
            FieldKind::Bytes => json!("AP8K".repeat(seed as usize % 50)),
            FieldKind::Enum(names) => json!(names[seed as usize % names.len()].1),
            FieldKind::Message(inner) => filled(inner, seed, text),
        };
        let value = match field.label {
            Label::Repeated => json!([value]),
            Label::Map => json!({text: value}),
            _ => value,
        };
        (field.name.to_owned(), value)
    };
    Value::Object(definition.iter().map(member).collect())
}

#[test]
fn fields_may_come_in_any_order_repeat_be_packed_and_be_unknown() {
    const INNER: FieldKind =
        FieldKind::Message(&[optional(1, "a", FieldKind::Int32), optional(2, "b", FieldKind::Bool)]);
    const OUTER: Definition = &[
        repeated(1, "list", FieldKind::Uint32),
        optional(2, "inner", INNER),
        optional(3, "text", FieldKind::Text),
    ];
    let message = b"\x1a\x01x\x08\x01\x12\x02\x08\x05\x4d1234\x0a\x03\x02\xac\x02\x12\x02\x10\x01\x1a\x01y";
    assert_eq!(
        read(OUTER, message),
        Ok(json!({"list": [1, 2, 300], "inner": {"a": 5, "b": true}, "text": "y"}))
    );
}

#[test]
fn a_malformed_message_is_refused_with_its_field() {
    for (message, error) in [
        (&b"\x0a\x05ab"[..], "it ends within a field"),
        (b"\x0a\x03\x0a\x01\xff", "framework_id: value: it is not UTF-8"),
        (b"\x08\x01", "framework_id: it has the wrong wire type"),
        (b"{}", "a field has an unknown wire type"),
        (b"\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "a number has over ten bytes"),
    ] {
        assert_eq!(read(scheduler::CALL, message), Err(error.into()));
    }
    let wordy = write(scheduler::CALL, json!({"revive": {"roles": vec![""; 400_000]}}));
    assert!(wordy.len() < 1 << 20 && read(scheduler::CALL, &wordy).unwrap_err().contains("over 1 MiB"));
}

#[test]
fn what_a_reader_would_refuse_is_left_out_or_filled_in() {
    let status = r#"{"task_id": {"value": "t"}, "state": "TASK_FAILED", "reason": "NOVEL", "healthy": 3, "data": "YW\nI",
        "message": "\udcff", "novel": 1e999, "labels": {"labels": [{"value": "v"}, 7]}, "container_status": {"executor_pid": "12"}}"#;
    let event = write(scheduler::EVENT, format!(r#"{{"update": {{"status": {status}}}}}"#));
    let wanted = json!({
        "task_id": {"value": "t"}, "state": "TASK_FAILED", "data": "YWI=",
        "labels": {"labels": [{"key": "", "value": "v"}]}, "container_status": {"executor_pid": 12},
    });
    assert_eq!(read(scheduler::EVENT, &event).unwrap()["update"]["status"], wanted);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_field_comes_back_as_it_was(seed: u64, text in "(?s).{0,200}") {
        for definition in ALL {
            let json = filled(definition, seed, &text);
            prop_assert_eq!(read(definition, &write(definition, &json)), Ok(json));
        }
    }

    #[test]
    fn a_damaged_message_is_refused_or_becomes_json(damage in prop::collection::vec(any::<(usize, u8)>(), 20)) {
        for definition in ALL {
            let whole = write(definition, filled(definition, 1, "a"));
            for &(at, byte) in &damage {
                let mut message = whole.clone();
                message[at % whole.len()] = byte;
                prop_assert!(read(definition, &message).map_or_else(|why| !why.is_empty(), |json| json.is_object()));
            }
        }
    }
}

#[test]
fn a_call_that_is_padded_with_unknown_fields_is_refused() {
    let unknown = [0xf8, 0x07, 0];
    assert_eq!(read(executor::CALL, &unknown.repeat(1 << 20)), Ok(json!({})));
    assert!(read(executor::CALL, &unknown.repeat((1 << 20) + 1)).unwrap_err().contains("unknown"));
}
