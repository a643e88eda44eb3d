use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

/// The inputs of a job with this command, whose source is completed with a file of these bytes.
fn inputs(
    command: &str,
    bytes: &[u8],
    source: impl FnOnce(Option<PathBuf>) -> Source,
) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut job = Job::new(["echo", command]);
    let total = job.read_tasks(source(Some(file.path().into()))).map_err(|error| error.to_string())?;
    job.check().map_err(|error| error.to_string())?;
    let Tasks::Inputs(inputs) = job.tasks else { panic!("it has no inputs") };
    let rows = Vec::from_iter(inputs.source.map(|input| serde_json::from_slice(&input.unwrap()).unwrap()));
    assert_eq!(total, Some(rows.len() as u64));
    Ok(rows)
}

fn csv(command: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
    inputs(command, bytes.as_ref(), |csv| Source { csv, ..Source::default() })
}

fn jsonl(command: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<Value>, String> {
    inputs(command, bytes.as_ref(), |jsonl| Source { jsonl, ..Source::default() })
}

#[track_caller]
fn refused(outcome: Result<Vec<Value>, String>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.contains(words), "{words:?} is not in: {error}");
}

fn params(texts: &[&str]) -> Vec<Param> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

proptest! {
    #[test]
    fn a_table_reads_the_same_however_it_was_saved(
        rows in prop::collection::vec(("x[ a,;|\t\n\"é]{0,5}", "[ a,;\t\n\"\\\\]{0,5}"), 0..6),
        delimiter in "[,;\t|]",
        end in "\n|\r\n|\r",
        title in prop::sample::select(&["", "Runs\n", "Runs~~\n~~\n", "Runs, of 5\" disks, May\n\n", "\n\n"]),
        gap in prop::sample::select(&["", "\n", "~\n", " \n"]),
        header in prop::sample::select(&["name~size", " name ~  size", "\"name\"~\"size\"~~"]),
        is_wide in any::<bool>(),
        is_ended in any::<bool>(),
    ) {
        let quoted = |cell: &String| match cell.contains(['"', '\n']) || cell.contains(&delimiter) {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell.clone(),
        };
        let body: String = rows.iter().map(|(name, size)| format!("\n{gap}{}~{}", quoted(name), quoted(size))).collect();
        let text = format!("\u{feff}{title}{header}{body}{}", if is_ended { "\n" } else { "" });
        let text = text.replace('~', &delimiter).replace('\n', &end);
        let bytes = if is_wide { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        let wanted = rows.iter().map(|(name, size)| json!({"name": name, "size": size})).collect();
        prop_assert_eq!(csv("{Name} {size}", bytes), Ok(wanted));
    }

    #[test]
    fn any_text_gives_objects_or_a_message(text in r#"(a|b|,|;|"|\n|\r| |\x00|\{|\}|:|sep=|\{"a":1\}){0,16}"#) {
        for outcome in [csv("{a}", &text), csv("", &text), jsonl("{a}", &text)] {
            match outcome {
                Ok(rows) => prop_assert!(rows.iter().all(Value::is_object)),
                Err(error) => prop_assert!(error.contains("line ") || error.contains("{a}"), "{error}"),
            }
        }
    }
}

#[test]
fn a_header_is_found_with_no_name_to_go_by() {
    let wanted = Ok(vec![json!({"a": "1,5", "b": "2"})]);
    assert_eq!(csv("", "Runs\na;b\n1,5;2\n"), wanted);
    assert_eq!(csv("", "sep=:\r\na:b\r\n1,5:2\r\n"), wanted);
    assert_eq!(csv("", ",a,b\n0,\"1,5\",2\n"), wanted);
}

#[test]
fn a_cell_in_brackets_is_a_value_in_a_table_that_no_section_opened() {
    assert_eq!(csv("{name}", "name,alt\nann,a\n[deleted],\nbob,b\n").unwrap().len(), 3);
}

#[test]
fn a_table_among_sections_is_read_alone() {
    let settings = String::from_iter((0..40).map(|at| format!("Key{at},{at}\n")));
    let sheet = format!(
        "[Header]\nDescription,Run 7\nSample_ID,none\n{settings}\n[Reads]\n151\n[Data]\nSample_ID,Description\nA,x\n\nB,y\n\
         [Settings]\nAdapter,ACGT\nSample_ID,Description,More\n"
    );
    let padded = |line: &str| format!("{line}{}\r\n", ",".repeat(3 - line.matches(',').count()));
    let quoted = |line: &str| format!("\"{}\"\n", line.replace(',', "\";\""));
    let wanted = [("A", "x"), ("B", "y")].map(|(id, text)| json!({"Sample_ID": id, "Description": text}));
    for text in [sheet.clone(), sheet.lines().map(padded).collect(), sheet.lines().map(quoted).collect()] {
        for command in ["{Sample_ID} {Description}", "{description/.}", "{sample_id} {index} {print $1}", ""]
        {
            assert_eq!(csv(command, &text).as_deref(), Ok(&wanted[..]), "{command}: {text}");
        }
        refused(csv("{Sample_IDs}", &text), "did you mean {Sample_ID}?");
    }
    for next in ["[More],", "[Settings (v2)],", "[Run/Settings]", "[Settings],note"] {
        let sheet = format!("[Top]\nx,y\n{next}\na,b\n1,2\n{next}\n3,4");
        assert_eq!(csv("{a}", &sheet), Ok(vec![json!({"a": "1", "b": "2"})]), "{next}");
    }
    assert_eq!(csv("{a}", "[Top]\na,x\n[Rows]\nb,a,c\n1,2,3\n[End]\n4").unwrap().len(), 1);
}

#[test]
fn a_value_in_brackets_is_no_section() {
    assert_eq!(csv("{a}", "a,b\n[x],1\n[1],\n[::1],\ny,2").unwrap().len(), 4);
    assert_eq!(csv("{a}", "a\n[x]\ny").unwrap().len(), 2);
    assert_eq!(csv("", "a\n[x]\ny").unwrap().len(), 2);
}

#[test]
fn the_header_has_all_the_names_even_if_one_is_a_key_above() {
    for gap in ["", "\n"] {
        let table = format!("site,Oslo\n{gap}site,Dose (mg)\nA,5");
        assert_eq!(csv("{site} {Dose (mg)}", table), Ok(vec![json!({"site": "A", "Dose (mg)": "5"})]));
    }
}

#[test]
fn a_title_as_wide_as_the_header_is_not_taken_for_it() {
    for command in ["", "{index}"] {
        refused(
            csv(command, "My study, 2026\nsample,reads\nA,a"),
            "line 1: it is unclear whether this line or line 2",
        );
    }
    assert_eq!(csv("", "site,2026\nA,7"), Ok(vec![json!({"site": "A", "2026": "7"})]));
    assert_eq!(csv("{site}", "site,2026\nA,x"), Ok(vec![json!({"site": "A", "2026": "x"})]));
    assert!(csv("", "site,2026\nA,NA").is_ok() && csv("", "site,2025,2026\nA,yes,no").is_ok());
}

#[test]
fn a_near_miss_of_any_name_is_refused_and_code_is_not() {
    let table = "Dose (mg),a.b,größe,count\n1,2,3,4";
    refused(csv("{Dose (g)}", table), "did you mean {Dose (mg)}?");
    refused(csv("{a.c}", table), "did you mean {a.b}?");
    refused(jsonl("{a.b}", r#"{"a":{"b":1}}"#), "{a} gives the whole value");
    assert!(csv(r#"{a,b} {count++} {print $1} {"a.b":1} {a:b} {a..b} {{a.c}}"#, table).is_ok());
}

#[test]
fn a_space_belongs_to_the_delimiter_only_if_the_header_has_it_so() {
    assert_eq!(
        csv("{a}", "a, \"b\", c\n1, \"2, 3\",  4"),
        Ok(vec![json!({"a": "1", "b": "2, 3", "c": " 4"})])
    );
    assert_eq!(csv("{a}", "a, b,c\n1, 2, 3"), Ok(vec![json!({"a": "1", "b": " 2", "c": " 3"})]));
}

#[test]
fn an_empty_table_has_no_task() {
    for text in ["", "\n,\n", "a,b\n"] {
        assert_eq!(csv("{a}", text), Ok(vec![]));
    }
    assert_eq!(jsonl("{a}", " \n"), Ok(vec![]));
}

#[test]
fn a_bad_row_is_named_by_the_line_that_it_starts_on() {
    for end in ["\n", "\r\n", "\r"] {
        let with = |row: &str| format!("Title\na,b\n\"1\n\",2\n\n{row}\n5,6\n").replace('\n', end);
        refused(csv("{a}", with("3")), "line 6: the row has 1 cell, and the header on line 2 has 2");
        refused(csv("{a}", with("3,4,5")), "line 6: the row has 3 cells");
        refused(csv("{a}", with("3,\"4")), "line 6: a quote in this row is never closed");
        refused(csv("{a}", with("3,\0")), "line 6: it is not UTF-8");
    }
    refused(csv("{a}", b"a\ncaf\xE9"), "line 2: it is not UTF-8");
}

#[test]
fn what_is_ambiguous_is_named() {
    refused(csv("", "a,b;c\n1,2;3"), "whether ',' or ';'");
    refused(csv("{a}", "a,b, a\n"), "two columns are named \"a\"");
    refused(csv("{ab}", "Ab,AB\n"), "\"Ab\" or \"AB\"");
    refused(csv("{index}", "Index,a\n"), "{INDEX}");
    refused(csv("{file}", "kind,size\nfile,3\nlink,4"), "line 2: this line has a name that the command uses");
    refused(csv("{a}", "a\n1,5"), "line 2: the row has 2 cells");
}

#[test]
fn a_misspelt_name_gets_a_suggestion() {
    refused(csv("{smaple_id}", "Runs\nSample ID,b\n1,2"), "line 2)\n  hint: did you mean {Sample ID}?");
    refused(csv("{a} {print}", "a,b\n"), "write {{print}}");
    refused(jsonl("{nmae/.}", r#"{"name":1}"#), "did you mean {name}?");
}

#[test]
fn each_limit_holds_exactly() {
    let cell = "x".repeat(limits::INPUT_BYTES - r#"{"a":""}"#.len());
    assert!(csv("{a}", format!("a\n{cell}")).is_ok());
    refused(csv("{a}", format!("a\n{cell}x")), "line 2: a row may be at most");
    refused(csv("{a}", format!("a\n\"{cell}\n{cell}")), "close a quote");
    let crossed = |csv| Source { csv, params: params(&["b=1"]), ..Source::default() };
    refused(inputs("", format!("a\n{cell}").as_bytes(), crossed), "line 2: a row may be at most");

    let header = |columns: usize| Vec::from_iter((0..columns).map(|at| format!("c{at}"))).join(",");
    assert!(csv("", header(limits::COLUMNS)).is_ok());
    refused(csv("", header(limits::COLUMNS + 1)), "at most 1024 columns");

    let source = |count| Source { count: Some(count), params: params(&["a=1,2"]), ..Source::default() };
    assert_eq!(
        Job::new(["true"]).read_tasks(source(limits::COMBINATIONS / 2)).unwrap(),
        Some(limits::COMBINATIONS)
    );
    refused(inputs("", b"", |_| source(limits::COMBINATIONS / 2 + 1)), "combinations");
}

#[test]
fn every_object_has_the_keys_that_are_used() {
    assert_eq!(
        jsonl("{A}", "\u{feff}{\"a\":1,\"b\":2}\r\n \r\n {\"a\":null}"),
        Ok(vec![json!({"a":1,"b":2}), json!({"a":null})])
    );
    for (row, words) in [
        (r#"{"b":1}"#, "line 3: \"a\" is missing"),
        (r#"{"a":1,"a":2}"#, "twice"),
        (r#"{"a":"\u0000"}"#, "NUL"),
        (r#"[{"a":1}]"#, "line 3: it is not one JSON object"),
        (r#"{"a":1},"#, "column 8"),
    ] {
        refused(jsonl("{a}", format!("{{\"a\":0}}\n\n{row}")), words);
    }
}

#[test]
fn parameters_are_crossed_with_the_last_changing_fastest() {
    let grid = || Source { params: params(&["a=1,2", r"b=x\,y,"]), ..Source::default() };
    let wanted = [("1", "x,y"), ("1", ""), ("2", "x,y"), ("2", "")].map(|(a, b)| json!({"a": a, "b": b}));
    assert_eq!(inputs("", b"", |_| grid()).unwrap(), wanted);
    assert_eq!(inputs("", b"{ }", |jsonl| Source { jsonl, ..grid() }).unwrap(), wanted);
    let lines = inputs("", b"p\nq", |lines| Source { lines, ..grid() }).unwrap();
    assert_eq!((lines.len(), &lines[5]), (8, &json!({"item": "q", "a": "1", "b": ""})));
    assert_eq!(inputs("", b"", |_| Source { count: Some(2), ..grid() }).unwrap()[4]["item"], 1);
    refused(inputs("", b"A\n1", |csv| Source { csv, ..grid() }), "that name too");
    for (texts, words) in
        [(&["a=1", "a=2"][..], "twice"), (&["index=1"], "another name"), (&["a b=1"], "letters")]
    {
        refused(inputs("", b"", |_| Source { params: params(texts), ..Source::default() }), words);
    }
}
